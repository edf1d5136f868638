"""`millpond report`: its figures, its answers and its files."""

import csv
import gzip
import io
import json
import os
import pty
import random
import resource
import subprocess
import time
import unittest
from collections import Counter
from pathlib import Path

from traces import COMMAND, DEMO, ENVIRONMENT, HEADER, MIB, CommandTest, Log, leak, run, training


def answers(report):
    return {finding["topic"]: finding["text"] for finding in report["findings"]}


def shares(moment, facet):
    return {row["name"]: row["bytes"] for row in moment[f"by_{facet}"]}


class Figures(CommandTest):
    def test_make_up_is_that_of_a_plain_model(self):
        chance = random.Random(5)
        log, live, states = Log(), {}, {}
        for event in range(3000):
            if event == 2000:
                log.fail(MIB)
                failure_line = log.line
            elif live and chance.random() < (0.4 if event < 1200 else 0.55):
                log.free(live.pop(chance.choice(list(live)))[0])
            else:
                names = f"s{chance.randrange(9)}", f"f{chance.randrange(30)}"
                stream = chance.randrange(3)
                block = log.allocate(chance.randrange(1, MIB), *names, stream=stream)
                live[log.line] = (block, *names, hex(stream))
            states[log.line] = dict(live)
        peak_line = max(states, key=lambda line: sum(row[0][1] for row in states[line].values()))

        report = self.json_of("report", log)
        lines = {"peak": peak_line, "last_failure": failure_line, "never_freed": log.line}
        for name, line in lines.items():
            moment, state = report[name], states[line]
            self.assertEqual((moment["line"], moment["live_blocks"]), (line, len(state)))
            for index, facet in enumerate(("scope", "site", "stream"), 1):
                expected = Counter()
                for row in state.values():
                    expected[row[index]] += row[0][1]
                self.assertEqual(shares(moment, facet), expected, (name, facet))
            largest = sorted(state, key=lambda each: -state[each][0][1])[:20]
            self.assertEqual([block["line"] for block in moment["largest_blocks"]], largest)

    def test_rmm_log_has_a_peak_and_no_names(self):
        result = run("report", DEMO)
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        self.assertRegex(result.stdout, r"^Peak +4\.12 GiB live")
        self.assertIn("by stream", result.stdout)
        self.assertNotIn("by scope", result.stdout)

    def test_sizes_and_lifetimes_are_counted(self):
        log = Log()
        old = log.allocate(1025)
        for _ in range(10):
            log.free(log.allocate(1024))
        log.free(old)
        report = self.json_of("report", log)
        sizes = [(row["up_to_bytes"], row["blocks"]) for row in report["sizes"]]
        self.assertEqual(sizes, [(1024, 10), (2048, 1)])
        lives = [(row["under_microseconds"], row["blocks"]) for row in report["lifetimes"]]
        self.assertEqual(lives, [(10_000, 10), (100_000, 1)])

    def test_time_goes_on_over_midnight_and_late_threads(self):
        log = Log(24 * 3600 - 1)
        for jump in (1500, -600, 2000, 0):
            log.allocate(8)
            log.milliseconds += jump - 1
        peak = self.json_of("report", log)["peak"]
        self.assertEqual((peak["seconds"], peak["time"]), (2.9, "00:00:01.900000"))

    def test_time_of_day_is_right_after_a_long_pause(self):
        log = Log(4 * 3600)
        log.allocate(8)
        log.milliseconds += 23 * 3600 * 1000
        log.fail(8)
        self.assertEqual(self.json_of("report", log)["last_failure"]["time"], "03:00:00.001000")

    def test_times_that_a_spreadsheet_shortened_are_not_used(self):
        report = self.json_of("report", str(training(2)).replace(",03:00:", ",00:"))
        self.assertIsNone(report["peak"]["seconds"])
        self.assertRegex(report["warnings"][0], r'^line 2 .*Time "00:00.000000" is not')
        self.assertIn("under_events", report["lifetimes"][0])

    def test_empty_trace_says_so(self):
        self.assertIn("no allocation", run("report", "-", trace=HEADER).stdout)
        self.assertEqual(self.json_of("report", HEADER)["peak"]["live_bytes"], 0)

    def test_top_bounds_the_lists(self):
        log = Log()
        for size in range(1, 10):
            log.allocate(size, f"scope{size}")
        self.assertIn("(7 more)", run("report", "-", "--top", 2, trace=log).stdout)
        self.assertEqual(
            shares(self.json_of("report", log, "--top", 1)["peak"], "scope"), {"scope9": 9}
        )
        self.assert_refused(run("report", "-", "--top", 0), "--top")

    def test_endless_names_are_folded_and_no_byte_is_lost(self):
        log = Log()
        for step in range(17_000):
            log.allocate(1, f"step {step}", f"site {step}")
        report = self.json_of("report", log)
        self.assertEqual(shares(report["peak"], "scope")["step #"], 17_000 - 8192)
        self.assertEqual(shares(report["peak"], "site")["(others)"], 17_000 - 16_384)
        self.assertIn("too many names", report["warnings"][0])

    def test_memory_does_not_grow_with_the_events(self):
        rows = "".join(training(500).rows[2:]).encode()

        def peak_kibibytes(repeats, *arguments):
            with subprocess.Popen(
                [COMMAND, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=ENVIRONMENT,
            ) as process:
                process.stdin.write(HEADER.encode())
                for _ in range(repeats):
                    process.stdin.write(rows)
                with Path(f"/proc/{process.pid}/status").open() as status:
                    return next(int(line.split()[1]) for line in status if "VmHWM" in line)

        for arguments in (("report", "-", "-o", os.devnull), ("fit", "-")):
            more = peak_kibibytes(150, *arguments) - peak_kibibytes(50, *arguments)
            self.assertLess(more * 1024, 4 * 400_000, arguments)

    def test_progress_shows_only_on_a_terminal(self):
        rows = "".join(training(2500).rows[2:]).encode()

        def run_slowly(errors):
            process = subprocess.Popen(
                [COMMAND, "report", "-"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
            )
            process.stdin.write(HEADER.encode() + rows)
            time.sleep(0.3)
            return process.communicate(rows)[1]

        self.assertEqual(run_slowly(subprocess.PIPE), b"")
        screen, terminal = pty.openpty()
        run_slowly(terminal)
        os.close(terminal)
        shown = os.read(screen, 4096)
        os.close(screen)
        self.assertRegex(shown, rb"read [\d,]+ rows\r\x1b\[K$")


class Steps(CommandTest):
    def steps(self, log):
        report = self.json_of("report", log)
        return report["steps"], answers(report)["Growth"]

    def test_leak_is_traced_to_its_scope_and_site(self):
        steps, text = self.steps(training(300, leak))
        self.assertEqual((steps["count"], steps["trend"]), (300, "more_blocks"))
        self.assertEqual((steps["bytes_per_step"], steps["blocks_per_step"]), (MIB, 1))
        self.assertEqual([row["name"] for row in steps["by_scope"]], ["step/metrics"])
        self.assertAlmostEqual(steps["by_site"][0]["bytes_per_step"] / MIB, 1, delta=0.05)
        self.assertIn('site "remember (metrics.py:5)"', text)
        self.assertIn('entries to "step/', text)

    def test_leak_in_a_few_steps_is_traced_too(self):
        for count in range(5, 16):
            for layers in range(20, 40, 3):
                log = Log()
                for _ in range(count):
                    log.allocate(MIB, "step/load")
                    saved = [log.allocate(4096 * (n + 1), "step/forward") for n in range(layers)]
                    log.free(*saved)
                names = [row["name"] for row in self.steps(log)[0]["by_scope"]]
                self.assertEqual(names, ["step/load"], (count, layers))

    def test_leak_that_begins_late_is_found(self):
        steps, _ = self.steps(training(60, lambda log, step: step >= 43 and leak(log, step)))
        self.assertEqual((steps["trend"], steps["bytes_per_step"]), ("more_blocks", MIB))
        self.assertEqual([row["name"] for row in steps["by_scope"]], ["step/metrics"])

    def test_leak_that_is_freed_at_exit_is_found(self):
        kept = []
        log = training(20, lambda log, step: kept.append(log.allocate(MIB, "step/metrics")))
        log.free(*kept)
        self.assertEqual(self.steps(log)[0]["by_scope"][0]["name"], "step/metrics")

    def test_cache_that_is_freed_after_many_steps_is_found(self):
        for count in range(300, 310):
            cache = []

            def grow(log, step, cache=cache):
                cache.append(log.allocate(MIB * (step + 1), "step/cache"))
                log.free(*cache[-2:-1])

            log = training(count, grow)
            log.free(cache[-1])
            names = [row["name"] for row in self.steps(log)[0]["by_scope"]]
            self.assertEqual(names, ["step/cache"], count)

    def test_without_scopes_steps_come_from_repeated_requests(self):
        steps, text = self.steps(training(30, lambda log, step: log.allocate(512), scopes=False))
        self.assertEqual((steps["count"], steps["scope"], steps["bytes_per_step"]), (30, None, 512))
        self.assertIn("requests that repeat", text)

    def test_numbered_scopes_are_steps(self):
        steps, _ = self.steps(training(12, name="step {}"))
        self.assertEqual((steps["count"], steps["scope"]), (12, "step 0/forward"))
        self.assertEqual(steps["trend"], "level")

    def test_warm_up_is_no_leak(self):
        for length in (1, 10, 25, 32):
            steps, text = self.steps(
                training(40, lambda log, step, length=length: step < length and leak(log, step))
            )
            self.assertEqual((steps["trend"], steps["since_step"]), ("warm_up", length + 1))
            self.assertNotIn("leak", text)

    def test_growing_cache_is_no_leak(self):
        cache = []

        def grow(log, step):
            cache.append(log.allocate((step + 1) * MIB, "step/cache"))
            log.free(*cache[:-1])
            del cache[:-1]

        steps, text = self.steps(training(20, grow))
        self.assertEqual((steps["trend"], steps["blocks_per_step"]), ("larger_blocks", 0))
        self.assertNotIn("leak", text)

    def test_random_requests_have_no_steps(self):
        chance, log = random.Random(3), Log()
        for _ in range(5000):
            log.free(log.allocate(256 * chance.randrange(1, 1000)))
        self.assertIsNone(self.steps(log)[0])


class Answers(CommandTest):
    def card(self, log):
        return answers(self.json_of("report", log))["A bigger card?"]

    def test_first_lines_say_what_failed_and_what_held_the_memory(self):
        log = training(200, leak)
        log.fail(70 * MIB, "step/forward", "logits (model.py:30) < main (train.py:9)")
        result = run("report", "-", trace=log)
        self.assertEqual(result.returncode, 0)
        top = " ".join(result.stdout.split("\n\n")[0].split())
        self.assertRegex(top, r"^Out of memory A request for 70.00 MiB failed at 03:00:01 ")
        self.assertIn('200.00 MiB (67%) was allocated in "step/metrics"', top)
        self.assertIn("Only for a while. The request and the live blocks come to 370.00 MiB", top)

    def test_bigger_card_helps_a_level_job(self):
        log = training(10)
        log.fail(100 * MIB)
        self.assertRegex(self.card(log), "^Likely.* 200.00 MiB")

    def test_bigger_card_is_not_the_cure_where_the_bytes_were_there(self):
        log = training(10)
        log.fail(30 * MIB)
        self.assertRegex(self.card(log), "^Not the first.* had 160.00 MiB live before")
        log.fail(100 * MIB, held=256 * MIB)
        self.assertRegex(self.card(log), "^Not the first.* the pool held")

    def test_pool_that_is_just_full_needs_a_bigger_card(self):
        log = Log()
        log.allocate(990 * MIB, held=1000 * MIB)
        log.fail(4 * MIB, held=1000 * MIB)
        self.assertRegex(self.card(log), "^For this request, yes.* 994.00 MiB")

    def test_no_card_helps_an_absurd_request(self):
        log = Log()
        log.fail(2**64 - 1)
        self.assertRegex(self.card(log), r"^No\.")


class Recordings(CommandTest):
    def test_devices_are_never_added_up(self):
        log = Log()
        for device, size in (("", 900), (0, 100), (1, 300), (0, 100)):
            log.allocate(size * MIB, device=device)
        self.assertEqual(self.json_of("report", log)["device"], 1)
        self.assertIn("--device takes host, 0, 1", run("report", "-", trace=log).stderr)
        log.fail(MIB, device=0)
        for flags, peak in (((), 200), (("--device", 1), 300), (("--device", "host"), 900)):
            self.assertEqual(self.json_of("report", log, *flags)["peak"]["live_bytes"], peak * MIB)
            for command in (("fit",), ("replay", "--simulate", "1GiB")):
                result = self.json_of(command[0], log, *command[1:], "--skip-failures", *flags)
                self.assertEqual(result["peak_live_bytes"], peak * MIB)
        self.assert_refused(run("report", "-", "--device", 2, trace=log), "no events of device 2")
        self.assert_refused(run("report", "-", "--device", "gpu"), "--device")

    def test_flight_recorders_opening_is_no_course_of_events(self):
        for opening, held in (({}, 64 * MIB), ({"thread": 0}, "")):
            log = Log()
            old = [log.allocate(MIB, f"step {step}", **opening) for step in range(50)]
            log.free(old[0], old[1], held=held, thread=7)
            log.allocate(MIB, held=held)
            report = self.json_of("report", log)
            self.assertEqual((report["earlier_blocks"], report["events"]), (50, 3))
            self.assertEqual((report["peak"]["event"], report["peak"]["live_bytes"]), (0, 50 * MIB))
            self.assertEqual(len(report["peak"]["largest_blocks"]), 20)
            self.assertIsNone(report["steps"])
            self.assertIn("Only a window", answers(report))
            self.assertTrue(self.json_of("fit", log)["at_least"])

    def test_recording_with_no_held_bytes_has_no_opening(self):
        self.assertEqual(self.json_of("report", training(2))["earlier_blocks"], 0)

    def test_every_command_reads_every_form(self):
        clean = str(training(6, leak))
        sheet = io.StringIO()
        writer = csv.writer(sheet, delimiter=";", quoting=csv.QUOTE_ALL)
        writer.writerows(row[::-1] for row in csv.reader(io.StringIO(clean)))
        forms = [gzip.compress(clean.encode()), sheet.getvalue().encode("utf-8-sig")]
        forms.append(gzip.compress(clean[:999].encode()) + gzip.compress(clean[999:].encode()))
        forms.append(gzip.compress(clean.encode("utf-16")))
        for command in ("report", "fit"):
            expected = self.json_of(command, clean)
            for form in forms:
                self.assertEqual(self.json_of(command, form), expected)
            rounded = clean.replace(f",{10 * MIB},", ",1.05E+07,")
            self.assert_refused(run(command, "-", trace=rounded), 'line 3: Size "1.05E+07" looks')

    def test_gzip_that_is_cut_off_or_damaged_is_named(self):
        packed = gzip.compress(DEMO.read_bytes())
        report = self.json_of("report", packed[: len(packed) // 2])
        self.assertGreater(report["events"], 1000)
        self.assertIn("gzip data stops", report["warnings"][-1])
        self.assert_refused(
            run("report", "-", trace=packed[:-8] + bytes(8)), "gzip data is damaged"
        )

    def test_rounded_held_bytes_are_left_out_with_a_warning(self):
        log = Log()
        log.allocate(8, held="1.23457E+11")
        log.allocate(8, held=4096)
        report = self.json_of("report", log)
        self.assertEqual((report["peak_held_bytes"], report["earlier_blocks"]), (4096, 0))
        self.assertRegex(report["warnings"][0], "^line 2: Held .* rounded")

    def test_names_stay_text(self):
        log = Log()
        log.allocate(8, "=1+1", "a\x1b[2J\nb")
        log.fail(8, "\x1b]0;title\x07", "\u202e")
        text = run("report", "-", trace=log).stdout
        self.assertIn("a\\x1b[2J\\x0ab", text)
        self.assertTrue(text.isascii() and text.replace("\n", "").isprintable())
        self.assertEqual(shares(self.json_of("report", log)["peak"], "scope"), {"=1+1": 8})


class Outputs(CommandTest):
    def test_perfetto_tracks_have_the_levels_and_the_failure(self):
        log = Log()
        log.free(log.allocate(100, held=256))
        log.fail(999, '"quoted"', held=128)
        path = self.folder / "tracks.json"
        self.assertEqual(run("report", "-", "--perfetto", path, trace=log).returncode, 0)
        events = json.loads(path.read_text())["traceEvents"]

        def track(name):
            return [(each["ts"], each["args"]["bytes"]) for each in events if each["name"] == name]

        self.assertEqual(track("live")[1:3], [(0, 100), (1000, 0)])
        self.assertEqual(track("held"), [(0, 256), (2000, 128)])
        self.assertEqual((events[-1]["ts"], events[-1]["args"]["scope"]), (2000, '"quoted"'))

    def test_output_never_overwrites_the_trace(self):
        trace = self.folder / "job.csv"
        trace.write_text(HEADER)
        (self.folder / "soft").symlink_to(trace)
        (self.folder / "hard").hardlink_to(trace)
        for flag in ("-o", "--perfetto"):
            for name in ("job.csv", "soft", "hard"):
                self.assert_refused(run("report", trace, flag, self.folder / name), "trace itself")
            with trace.open() as file:
                self.assert_refused(run("report", "-", flag, trace, stdin=file), "trace itself")
        self.assertEqual(trace.read_text(), HEADER)

    def test_bad_output_is_refused_before_the_trace_is_read(self):
        cases = {"is a folder": ["-o", "."], "No such file": ["-o", "no/page.html"]}
        cases |= {"same file": ["-o", "a", "--perfetto", "./a"], "file's name": ["-o", "-"]}
        for message, flags in cases.items():
            self.assert_refused(run("report", "-", *flags, cwd=self.folder), message)

    def test_failed_run_leaves_the_old_file_and_no_other(self):
        page = self.folder / "page.html"
        page.write_text("old")
        self.assert_refused(run("report", "-", "-o", page, trace=HEADER + "bad\n"), "line 2")

        def fill_the_disk():
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

        result = run("report", DEMO, "-o", page, preexec_fn=fill_the_disk)
        self.assert_refused(result, f"can't write {page}", code=3)
        self.assertEqual((list(self.folder.iterdir()), page.read_text()), ([page], "old"))


if __name__ == "__main__":
    unittest.main()
