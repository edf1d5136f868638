"""`report`, `fit` and `replay` on PyTorch's files, RMM's older logs, and what is no trace."""

import gzip
import json
import os
import pickle
import random
import unittest

from pytorch_files import (
    FORWARD,
    NODE,
    TORCH,
    USER,
    Snapshot,
    frame,
    memory,
    operator,
    profile,
    trained,
)
from traces import HEADER, MIB, CommandTest, TrainingLog, run


def shares(moment, facet):
    return {row["name"]: row["bytes"] for row in moment[f"by_{facet}"]}


def answers(report):
    return {each["topic"]: each["text"] for each in report["findings"]}


class Recordings(CommandTest):
    def job(self, in_step, devices=(0,)):
        """Fails in its second backward pass, and goes on. `in_step` is the optimizer's part."""
        log = TrainingLog()
        for device in devices:
            log.allocate(10 * MIB, phase="building", device=device)
            log.allocate(1 * MIB, device=device)
        for step in range(3):
            gradients = []
            for device in devices:
                saved = log.allocate(40 * MIB, phase="forward", device=device)
                passing = log.allocate(7 * MIB, phase="backward", device=device)
                gradients.append(
                    log.allocate(
                        10 * MIB, "step", "Mm", phase="backward", device=device, region="r"
                    )
                )
                if step == 1:
                    log.fail(1 << 40, device=device)
                log.free(passing, saved)
            in_step(log, step)
            log.steps += 1
            log.free(*gradients)
        return str(log)

    def test_what_outlives_a_pass_or_a_step_is_told_from_temporaries(self):
        def in_step(log, step):
            if step == 0:
                log.allocate(20 * MIB, phase="optimizer")
                log.allocate(2 * MIB, phase="optimizer state")
            log.free(log.allocate(100 * MIB, phase="optimizer"))

        report = self.json_of("report", self.job(in_step))
        lasting = {"parameters": 10, "gradients": 10, "optimizer state": 22, "": 1}
        for moment, more in (
            ("last_failure", {"activations": 40, "other": 7}),
            ("peak", {"other": 100}),
        ):
            expected = {name: size * MIB for name, size in (lasting | more).items()}
            self.assertEqual(shares(report[moment], "category"), expected)
        self.assertIn("optimizer state 22.00 MiB", answers(report)["What it was for"])
        self.assertNotIn("Reserved", answers(report))

    def test_step_with_no_request_counts_on_every_device(self):
        text = self.job(lambda *_: None, devices=(0, 1))
        for device in "01":
            report = self.json_of("report", text, "--device", device)
            self.assertEqual(shares(report["last_failure"], "category")["gradients"], 10 * MIB)

    def test_reading_ahead_changes_nothing_but_the_categories(self):
        def without_categories(value):
            if isinstance(value, list):
                return [without_categories(each) for each in value]
            if not isinstance(value, dict):
                return value
            left_out = ("category", "by_category", "findings", "trace")
            return {key: without_categories(value[key]) for key in value if key not in left_out}

        text = self.job(lambda *_: None)
        plain = self.json_of("report", text.replace("OptimizerSteps", "Other"))
        self.assertEqual(shares(plain["peak"], "category"), {"": 68 * MIB})
        self.assertEqual(
            without_categories(self.json_of("report", text)), without_categories(plain)
        )


class Snapshots(CommandTest):
    def test_peak_is_split_into_categories(self):
        sizes = {"parameters": 10, "gradients": 10, "optimizer state": 20, "activations": 40}
        expected = {name: size * MIB for name, size in {**sizes, "other": 7}.items()}
        hook = frame("_post_backward_hook", TORCH + "distributed/fsdp/_runtime_utils.py")
        for backward in (), [frame("backward", "kernel.py")], [hook], NODE:
            report = self.json_of("report", trained(backward).pickled())
            self.assertEqual(report["format"], "snapshot")
            self.assertEqual(shares(report["peak"], "category"), expected)
        sites = shares(report["peak"], "site")
        self.assertEqual(sites["MmBackward0"], 17 * MIB)
        self.assertEqual(sites["main (train.py:9) via forward (models/gpt.py:5)"], 40 * MIB)
        self.assertEqual(shares(report["peak"], "scope")["Optimizer.step#Adam.step"], 20 * MIB)

    def test_backward_block_with_no_node_has_a_site(self):
        engine = frame("torch::autograd::Engine::evaluate_function(Task&)", "??", 0)
        peak = self.json_of("report", trained([engine]).pickled())["peak"]
        self.assertEqual(shares(peak, "site")["autograd's engine"], 17 * MIB)

    def test_copied_sharded_gathered_and_loaded_weights_are_parameters(self):
        for name, path, around in (
            ("__deepcopy__", "nn/parameter.py", USER),
            ("__init__", "distributed/fsdp/fully_sharded_data_parallel.py", USER),
            ("fully_shard", "distributed/_composable/fsdp/fully_shard.py", USER),
            ("parallelize_module", "distributed/tensor/parallel/api.py", USER),
            ("_unshard", "distributed/fsdp/_runtime_utils.py", FORWARD),
            ("unshard", "distributed/fsdp/_fully_shard/_fsdp_param_group.py", FORWARD),
            ("wait_for_unshard", "distributed/fsdp/_fully_shard/_fsdp_param_group.py", NODE),
            ("_materialize_copy", "../transformers/core_model_loading.py", ()),
        ):
            job = Snapshot()
            job.allocate(MIB, [frame(name, TORCH + path), *around])
            job.allocate(512, [frame(name, "/work/mine.py"), *FORWARD])
            peak = self.json_of("report", job.pickled())["peak"]
            self.assertEqual(shares(peak, "category"), {"parameters": MIB, "activations": 512})

    def test_layers_of_a_pass_that_fails_are_not_taken_for_a_leak(self):
        job = Snapshot()
        for _ in range(24):
            job.allocate(10 * MIB, FORWARD)
        job.fail(10 * MIB)
        report = self.json_of("report", job.pickled())
        self.assertIsNone(report["steps"])
        self.assertIn("For this request, yes", answers(report)["A bigger card?"])

    def test_report_has_what_was_reserved_and_the_limit_of_fit(self):
        data = trained().pickled()
        report = self.json_of("report", data)
        self.assertEqual(report["peak_held_bytes"], 148 * MIB)
        self.assertEqual(
            shares(report["peak"], "site")["(no frames, as in the backward pass)"], 17 * MIB
        )
        self.assertIn('came from "main (train.py:9)"', answers(report)["What held it"])
        self.assertIn("reserved 59.00 MiB beyond the live bytes", answers(report)["Reserved"])
        limit = self.json_of("fit", data)["limit_bytes"]
        self.assertEqual(report["least_limit_bytes"], limit)
        replay = self.json_of("replay", data, "--simulate", "1GiB", "--limit", limit)
        self.assertEqual(replay["peak_live_bytes"], 87 * MIB)
        result = run("replay", "-", "--simulate", "1GiB", "--limit", "80MiB", trace=data)
        self.assertEqual(result.returncode, 1)
        self.assertRegex(result.stderr, r": entry \d+, in pass 1")

    def test_every_protocol_and_gzip_give_the_same(self):
        expected = self.json_of("report", trained().pickled())
        for protocol in range(2, 6):
            data = gzip.compress(pickle.dumps(trained().data(), protocol))
            self.assertEqual(self.json_of("report", data), expected)

    def test_any_tail_of_a_history_has_the_true_peak(self):
        dice = random.Random(1)
        job, live, idle, levels = Snapshot(), [], [], []
        for _ in range(300):
            start = len(job.trace)
            before = sum(block["requested_size"] for block in live)
            if live and dice.random() < 0.48:
                idle.append(live.pop(dice.randrange(len(live))))
                job.free(idle[-1])
            else:
                live.append(job.allocate(dice.randrange(1, 512), USER, idle and idle.pop()))
            levels.append((start, max(before, sum(block["requested_size"] for block in live))))
        whole = job.trace
        for first in range(0, 300, 37):
            job.trace = whole[levels[first][0] :]
            report = self.json_of("report", job.pickled())
            self.assertEqual(report["peak"]["live_bytes"], max(each[1] for each in levels[first:]))
            self.assertEqual(report["warnings"], [])

    def test_oom_is_the_failure(self):
        job = trained()
        job.fail(900 * MIB)
        report = self.json_of("report", job.pickled())
        failure = report["last_failure"]
        self.assertEqual((failure["requested_bytes"], failure["line"]), (900 * MIB, len(job.trace)))
        self.assertEqual(shares(failure, "site"), {"main (train.py:9)": 30 * MIB})
        self.assertIn("The device had 5.00 MiB free", answers(report)["Out of memory"])

    def test_no_history_still_gives_the_make_up(self):
        job = trained()
        for data in {"segments": job.segments, "device_traces": [[]]}, job.segments:
            report = self.json_of("report", pickle.dumps(data))
            self.assertEqual((report["events"], report["least_limit_bytes"]), (0, None))
            expected = {"parameters": 10 * MIB, "optimizer state": 20 * MIB}
            self.assertEqual(shares(report["peak"], "category"), expected)
            self.assertIn("no history", answers(report)["Not in the file"])

    def test_a_pending_free_is_live_and_skipped_actions_are_noticed(self):
        for state in "active_pending_free", "active_awaiting_free":
            job = Snapshot()
            block = job.allocate(1000)
            job.entry("free_requested", addr=block["address"], size=1000)
            block["state"] = state
            job.allocate(24)
            self.assertEqual(self.json_of("report", job.pickled())["peak"]["live_bytes"], 1024)
        for skipped, is_whole in (
            ("free_requested", True),
            ("free_completed", True),
            ("free", False),
        ):
            job = trained()
            job.trace = [each for each in job.trace if not each["action"].startswith(skipped)]
            report = self.json_of("report", job.pickled())
            self.assertEqual(report["peak"]["live_bytes"] == 87 * MIB, is_whole)
            self.assertEqual("skip_actions" in str(report["warnings"]), not is_whole)

    def test_devices_are_kept_apart(self):
        first, second = trained(), Snapshot(1)
        second.allocate(MIB)
        second.fail(MIB)
        data = pickle.dumps(
            {
                "segments": first.segments + second.segments,
                "device_traces": [first.trace, second.trace, []],
            }
        )
        self.assertEqual(self.json_of("report", data)["peak"]["live_bytes"], MIB)
        report = self.json_of("report", data, "--device", "0")
        self.assertEqual(report["peak"]["live_bytes"], 87 * MIB)

    def test_pinned_memory_is_the_host(self):
        pinned = Snapshot(-1)
        pinned.free(pinned.allocate(500 * MIB, USER))
        pinned.allocate(MIB, USER)
        both = trained().data() | {"host_segments": pinned.segments, "host_traces": pinned.trace}
        data = pickle.dumps(both)
        self.assertEqual(self.json_of("report", data)["peak"]["live_bytes"], 87 * MIB)
        report = self.json_of("report", data, "--device", "host")
        self.assertEqual(shares(report["peak"], "site"), {"main (train.py:9)": 500 * MIB})
        self.assertEqual((report["peak_held_bytes"], report["warnings"]), (501 * MIB, []))
        self.assertIsNone(report["least_limit_bytes"])

    def test_snapshot_made_on_millpond_has_no_history_of_held_bytes(self):
        job = trained()
        job.segments.append({"device": 0, "address": 0, "total_size": 100 * MIB, "blocks": []})
        report = self.json_of("report", job.pickled())
        self.assertEqual(
            (report["peak"]["live_bytes"], report["peak_held_bytes"]), (87 * MIB, None)
        )
        self.assertIn("made on millpond", answers(report)["Not in the file"])

    def test_nothing_in_a_pickle_runs(self):
        made = self.folder / "made"

        class Call:
            def __reduce__(self):
                return os.mkdir, (str(made),)

        for protocol in range(6):
            data = pickle.dumps({"segments": [], "more": Call()}, protocol)
            message = 'the global "posix.mkdir"' if protocol >= 2 else "protocol 0 or 1"
            self.assert_refused(run("report", "-", trace=data), message)
        self.assertFalse(made.exists())

    def test_names_stay_text(self):
        job = Snapshot()
        job.allocate(MIB, [frame("\x1b[2J\udc80", "a\nb.py")])
        result = run("report", "-", trace=job.pickled())
        self.assertIn(r"\x1b[2J\xed\xb2\x80 (a\x0ab.py:1)", result.stdout)

    def test_faults_and_limits_are_named(self):
        segment = {"address": 1, "total_size": 1, "blocks": [{"size": 1}] * 1000}
        entry = {"action": "alloc", "addr": 1, "size": -1}
        for data, message in (
            (trained().pickled()[:-9], "cut off"),
            (trained().pickled() * 2, "more data follows"),
            (pickle.dumps({"weights": []}), 'no list of "segments"'),
            (pickle.dumps({"segments": [], "device_traces": [[entry]]}), 'entry 1: "size"'),
            (pickle.dumps({"segments": [segment] * 1000}), "repeats"),
            (b"\x80\x04" + b"](" * 101, "100 levels of nesting"),
            (b"\x80\x04" + b"]" * (2 << 20), "unfinished objects"),
            (b"\x80\x04\x8d" + b"\xff" * 8, "bytes in one string"),
            (b"\x80\x04Nr\xff\xff\xff\x0f.", "out of order"),
        ):
            self.assert_refused(run("report", "-", trace=data), message)


class Profiles(CommandTest):
    def test_ranges_become_scopes_sites_and_categories_in_any_order(self):
        events = [
            operator("ProfilerStep#1", 0, 100, kind="user_annotation"),
            operator("job.py(7): step", 1, 90, kind="python_function"),
            operator("aten::mm", 5, 10, **{"Sequence number": 3}),
            operator("gemm", 5, 10, kind="kernel"),
            memory(6.25, 4096, 16, 4096),
            operator("autograd::engine::evaluate_function: MmBackward0", 20, 10, thread=2),
            memory(21, 1024, 32, 5120, thread=2),
            operator("Optimizer.step#SGD.step", 40, 10, kind="user_annotation"),
            memory(41, 512, 48, 5632),
            memory(60, -4096, 16, 1536),
        ]
        for order in events, events[::-1]:
            peak = self.json_of("report", gzip.compress(profile(*order)))["peak"]
            expected = {"activations": 4096, "gradients": 1024, "optimizer state": 512}
            self.assertEqual(shares(peak, "category"), expected)
            self.assertEqual(shares(peak, "scope")["ProfilerStep#1/aten::mm"], 4096)
            self.assertEqual(shares(peak, "site"), {"step (job.py:7)": 4608, "MmBackward0": 1024})

    def test_site_is_the_users_line_before_a_librarys(self):
        calls = (
            "/ray/job.py(7): main",
            "transformers/trainer.py(20): train",
            "mine/model.py(3): f",
            "copy.py(1): deepcopy",
            "peft/layer.py(5): g",
            "torch/_tensor.py(9): h",
        )
        events = [
            operator(name, at, 50 - at * 2, 1, "python_function") for at, name in enumerate(calls)
        ]
        peak = self.json_of("report", profile(*events, memory(20, 512, 16)))["peak"]
        site = "f (model.py:3) < main (job.py:7) via g (peft/layer.py:5)"
        self.assertEqual(shares(peak, "site"), {site: 512})

    def test_steps_are_marked_by_annotations_and_never_by_operators(self):
        def job(steps):
            events = []
            for start in range(0, 1000 * steps, 1000):
                events.append(operator(f"ProfilerStep#{start}", start, 999, kind="user_annotation"))
                for layer in range(1, 25):
                    name, at = f"aten::{'mm' if layer % 2 else 'relu'}", start + 10 * layer
                    events.append(operator(name, at, 5, **{"Sequence number": layer}))
                    events += memory(at + 1, MIB, layer), memory(start + 900, -MIB, layer)
            return self.json_of("report", profile(*events))

        self.assertIn("the layers of a forward pass", answers(job(1))["Growth"])
        steps = job(5)["steps"]
        self.assertEqual((steps["count"], steps["trend"]), (5, "level"))

    def test_stray_bytes_in_a_name_spoil_only_the_name(self):
        data = profile(operator("a?b", 0, 9), memory(1, 512, 16)).replace(b"?", b"\xff\xc3")
        for text in data, data.replace(b"{", b'{"long": "' + "池".encode() * 50_000 + b'",', 1):
            peak = self.json_of("report", text)["peak"]
            self.assertEqual(shares(peak, "scope"), {"a\ufffd\ufffdb": 512})

    def test_event_that_pytorch_garbled_costs_only_itself(self):
        # Long enough for such an event to lie at every place in the reader's pieces.
        events = []
        for at in range(0, 30_000, 10):
            events.append(operator("outer", at, 9))
            events.append(operator("job.py(0): ?", at + 1, 1, kind="python_function", rate="!"))
            events.append(memory(at + 3, 512, at + 1))
        whole = {"traceEvents": events, "baseTimeNanoseconds": 10**18}
        for text in json.dumps(whole, indent=2).encode(), json.dumps(events).encode():
            expected = self.json_of("report", text)
            for old, new in (
                *(
                    (b"?", name)
                    for name in (b"\x0f\xb0", b'{"a": "b"}', b"a\n  b", b"c:\\x", b"\\")
                ),
                *((b'"!"', value) for value in (b"inf", b"N/A", b"", b'[{"a": [1')),
            ):
                report = self.json_of("report", text.replace(old, new))
                self.assertEqual(report["peak"], expected["peak"])
                (warning,) = report["warnings"]
                self.assertRegex(warning, r"entry 2 is invalid JSON.*\(3000 in all\)")

    def test_memory_event_is_never_passed_over(self):
        data = profile(
            operator("a?", 0, 9), memory(1, 512, 16), memory(2, 777, 32), memory(3, 1, 9)
        )
        for damaged in (
            data.replace(b"777", b"7x7"),
            data.replace(b"[memory]", b"[mem\x01ory]", 1),
            data.replace(b"?", b'"').replace(b'"ph": "i",', b"", 1),
            data.replace(b"?", b"\0" * 100),
            data.replace(b"?", b'"') * 2,
        ):
            self.assert_refused(run("report", "-", trace=damaged), "invalid at byte")

    def test_cut_file_is_told_from_one_with_a_bad_last_byte(self):
        for name in b"b", b'"':
            data = profile(operator("a?", 0, 9), memory(1, 512, 16)).replace(b"?", name)
            for size in range(len(data) - 60, len(data)):
                result = run("report", "-", trace=data[:size])
                self.assert_refused(result, f"cut off at byte {size};")
            self.assert_refused(run("report", "-", trace=data[:-1] + b",}"), "invalid at byte")

    def test_older_blocks_count(self):
        data = profile(memory(1, 512, 16, 10_512), memory(2, -3000, 32, 7512))
        report = self.json_of("report", data)
        self.assertEqual((report["peak"]["live_bytes"], report["earlier_blocks"]), (10_512, 2))
        self.assertEqual(report["warnings"], [])
        self.assertTrue(self.json_of("fit", data)["at_least"])

    def test_peak_is_pytorchs_total_though_events_are_missing(self):
        for seed in range(8):
            dice = random.Random(seed)
            live, events, totals = {}, [], []
            for time in range(400):
                address = dice.randrange(1, 30)
                size = -live.pop(address) if address in live else dice.randrange(1, 5) * 512
                if size > 0:
                    live[address] = size
                if dice.random() < 0.8:
                    total = sum(live.values())
                    events.append(memory(time, size, address, total))
                    totals += total, total - size
            report = self.json_of("report", profile(*events))
            self.assertEqual(report["peak"]["live_bytes"], max(totals))
            self.assertIn("with no event", report["warnings"][0])

    def test_no_addresses_gives_only_what_is_certain(self):
        data = profile(
            operator("f", 0, 10, thread="1", kind="Operator"),
            *(operator(name, at, 1, thread="1") for name, at in (("a", 1), ("b", 3), ("c", 5))),
            *(memory(at, size) for at, size in ((1, 512), (3, 512), (4, -512), (5, 2048))),
        )
        report = self.json_of("report", data)
        self.assertEqual(shares(report["peak"], "scope"), {"f/c": 2048, "f": 512})
        self.assertEqual(report["lifetimes"], [])
        self.assertIn("no addresses", answers(report)["Not in the file"])

    def test_out_of_memory_is_the_failure(self):
        data = profile(memory(1, 512, 16, 512), memory(2, MIB, total=512, name="[OutOfMemory]"))
        for form in data, data.decode().encode("utf-16"), b"\xef\xbb\xbf" + data:
            failure = self.json_of("report", form)["last_failure"]
            self.assertEqual((failure["requested_bytes"], failure["live_bytes"]), (MIB, 512))

    def test_faults_and_limits_are_named(self):
        for data, message in (
            (profile(operator("aten::mm", 1, 1)), "profile_memory=True"),
            (profile(memory(1, 512, 16))[:-30], "cut off"),
            (profile(memory(1, "512", 16)), 'entry 1: "Bytes" is missing or no number'),
            (b'{"traceEvents": [nan]}   ', "invalid at byte"),
            (b'[{"name": "say "hi"", "pid": 1}]', "invalid at byte 17"),
            (b"[" * 101, "100 levels of nesting"),
            (b'{"' + b"a" * 17 * MIB, "longer than the limit"),
            (json.dumps(trained().data()).encode(), "a snapshot as JSON"),
            (b"[[1, 2], [3, 4]]", 'no "traceEvents"'),
        ):
            self.assert_refused(run("report", "-", trace=data), message)


class OtherFiles(CommandTest):
    def test_rmms_older_logs_are_read(self):
        first = (
            "Event Type,Device ID,Address,Stream,Size (bytes),Free Memory,Total Memory,"
            "Current Allocs,Start,End,Elapsed,Location\n"
            "Alloc,1,0x100,0,700,0,0,1,2.5,2.6,0.1,a.py:1\nFree,1,0x100,0,0,0,0,0,4,4.1,0.1,a.py:2\n"
        )
        second = (
            "Thread,Time,Action,Pointer,Size,Stream\n"
            "1,1600000000.25,allocate,0x100,700,0\n1,1600000001.75,deallocate,0x100,700,0\n"
        )
        for log in second, first:
            report = self.json_of("report", log)
            self.assertEqual((report["peak"]["live_bytes"], report["warnings"]), (700, []))
            end = report["never_freed"]
            self.assertEqual((end["live_bytes"], end["seconds"]), (0, 1.5))
        self.assertEqual((report["device"], shares(report["peak"], "site")), (1, {"a.py:1": 700}))

    def test_look_alikes_are_named_but_may_be_a_title(self):
        for text, message in (
            ("[ 7][10:00:00:000001][info ] ----- RMM LOG BEGIN -----\n", "RMM's debug log"),
            ("|  PyTorch CUDA memory summary, device ID 0  |\n", "_dump_snapshot"),
            ("timestamp, memory.used [MiB]\n", "nvidia-smi"),
            ("<!DOCTYPE html>\n", "a web page"),
            ('{"job": 7}\n', "profile_memory=True"),
        ):
            self.assert_refused(run("report", "-", trace=text), message)
            self.assertEqual(self.json_of("report", text + HEADER)["format"], "log")


if __name__ == "__main__":
    unittest.main()
