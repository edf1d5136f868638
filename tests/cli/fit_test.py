"""`millpond fit`, and `millpond replay` on a trace with a failure."""

import json
import unittest

from traces import DEMO, ENVIRONMENT, HEADER, MIB, CommandTest, Log, run


def job_that_failed():
    """Four threads on three streams reuse addresses, until 96 MiB more don't fit in 256 MiB."""
    log = Log()
    for turn in range(60):
        cells = {"thread": 1 + turn % 4, "stream": turn % 3}
        log.free(log.allocate((8 + turn) * MIB, **cells), stream=(turn + 1) % 3)
    kept = [log.allocate(48 * MIB, thread=1 + turn, stream=turn % 3) for turn in range(4)]
    log.fail(96 * MIB, thread=2, stream=1)
    line = log.line
    log.free(*kept)
    return log, line


class Replay(CommandTest):
    def replay(self, log, *flags, code=0):
        return self.json_of("replay", log, "--simulate", "80GiB", *flags, code=code)

    def test_fails_at_the_event_that_failed_and_passes_under_a_larger_limit(self):
        log, line = job_that_failed()
        failure = self.replay(log, "--limit", "256MiB", code=1)["out_of_memory"]
        self.assertEqual((failure["line"], failure["requested_bytes"]), (line, 96 * MIB))
        passed = self.replay(log, "--limit", "320MiB", "--lag", 9, "--passes", 2)
        self.assertEqual((passed["repeated_failures"], passed["order_violations"]), (1, 0))

    def test_recorded_failure_can_be_skipped(self):
        log, _ = job_that_failed()
        result = self.replay(log, "--limit", "256MiB", "--skip-failures")
        self.assertEqual((result["skipped_rows"], result["peak_live_bytes"]), (1, 192 * MIB))

    def test_truncated_recording_gives_a_line_number(self):
        log = Log()
        log.allocate(MIB, "step", "f (a.py:1)", held=2 * MIB)
        whole = str(log)
        log.allocate(MIB, "step", "f (a.py:1)", held=2 * MIB, device=12)
        for length in range(len(whole) + 1, len(str(log)), 3):
            result = run(
                "replay", "-", "--simulate", "1GiB", "--device", 0, trace=str(log)[:length]
            )
            self.assertEqual(result.returncode, 0, result.stderr)
            self.assertRegex(result.stderr, "line 3: .*cut off")


class Fit(CommandTest):
    def test_trace_runs_under_the_limit_and_not_under_the_next_below(self):
        for settings in ("backend:virtual_memory,limit:1MiB", "backend:chunks"):
            environment = {**ENVIRONMENT, "MILLPOND_CONF": settings}
            found = json.loads(run("fit", DEMO, "--json", env=environment).stdout)
            self.assertFalse(found["at_least"])
            self.assertIn(found["backend"], settings)
            limit = found["limit_bytes"]
            for tried, code in ((limit, 0), (limit - found["resolution_bytes"], 1)):
                result = run(
                    "replay", DEMO, "--simulate", "80GiB", "--limit", tried, env=environment
                )
                self.assertEqual(result.returncode, code, (settings, tried))

    def test_failed_job_needs_at_least_room_for_its_last_request(self):
        log, line = job_that_failed()
        found = self.json_of("fit", log)
        self.assertTrue(found["at_least"])
        self.assertTrue(288 * MIB <= found["limit_bytes"] <= 320 * MIB)
        text = " ".join(run("fit", "-", trace=log).stdout.split())
        self.assertRegex(text, f"^Needs at least .* line {line}.* How exact")
        self.assertLess(self.json_of("fit", log, "--skip-failures")["limit_bytes"], 256 * MIB)

    def test_recording_settings_leave_the_trace_alone(self):
        trace = self.folder / "a,b.csv"
        trace.write_text(str(job_that_failed()[0]))
        before = trace.read_bytes()
        settings = f' Record : "{trace}",flight:10,backend:chunks'
        environment = {**ENVIRONMENT, "MILLPOND_CONF": settings, "MILLPOND_DRIVER": "simulated"}
        for arguments in (("fit", trace), ("replay", trace), ("info",)):
            self.assertRegex(run(*arguments, env=environment).stdout, "(?i)backend +chunks")
        self.assertEqual((list(self.folder.iterdir()), trace.read_bytes()), ([trace], before))

    def test_empty_trace_needs_nothing(self):
        self.assertEqual(self.json_of("fit", HEADER)["limit_bytes"], 0)

    def test_trace_that_fits_nowhere_exits_with_1(self):
        for size in (2 << 40, 32 << 40):
            log = Log()
            log.allocate(size)
            self.assertIsNone(self.json_of("fit", log, code=1)["limit_bytes"])

    def test_missing_folder_for_temporary_files_is_named(self):
        result = run("fit", DEMO, env={**ENVIRONMENT, "TMPDIR": str(self.folder / "gone")})
        self.assert_refused(result, "TMPDIR", code=3)


if __name__ == "__main__":
    unittest.main()
