"""Times unchanged programs with and without the preloaded library, and prints a table.

Control is the gain of a second process without the library, so its distance from 1 is noise.
Exits with 1 if a program failed or its results differ.
"""

import argparse
import contextlib
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import millpond
from libraries import LIBRARIES

PRELOADED = {
    "LD_PRELOAD": str(Path(millpond.get_library_dir(), "libmillpond_preload.so")),
    "MILLPOND_PRELOAD": "summary",
}
LEAST_TURNS, LEAST_SECONDS, CORES = 11, 4, 4


class Process:
    """A program that takes turns, as program.cu describes."""

    def __init__(self, command: list[str], variables: dict[str, str]) -> None:
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115 (`finish` closes it)
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command,
            env=os.environ | variables,
            stdin=pipe,
            stdout=pipe,
            stderr=self.errors,
            text=True,
        )
        self.times: dict[str, list[float]] = {}
        self.results: list[str] = []

    def confine_to(self, cores: list[int]) -> None:
        for thread in Path(f"/proc/{self.process.pid}/task").iterdir():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cores)

    def wait_until_ready(self) -> None:
        assert self.process.stdout is not None
        while line := self.process.stdout.readline().strip():
            name, microseconds, result = line.split("\t")
            self.times.setdefault(name, []).append(float(microseconds))
            self.results.append(result)

    def take_turn(self) -> None:
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), b"\n")
        self.wait_until_ready()

    def finish(self) -> str:
        """The counts of the preloaded library's summary."""
        self.process.communicate()
        with self.errors:
            self.errors.seek(0)
            errors = self.errors.read()
        if code := self.process.returncode:
            raise ChildProcessError(f"{self.process.args!r} ended with {code}: {errors[-800:]}")
        served = re.search(r"served (\d+) allocations.* left (\d+)", errors)
        return " / ".join(served.groups()) if served else "none"


def report(plain: Process, pooled: Process, control: Process) -> bool:
    try:
        plain.finish()
        control.finish()
        counts = pooled.finish()
    except ChildProcessError as error:
        print(error, file=sys.stderr)
        return False
    same = plain.results == pooled.results
    for name in plain.times:
        before, after, again = (
            statistics.median(each.times[name]) for each in (plain, pooled, control)
        )
        figures = f"{before:.1f} | {after:.1f} | {before / after:.2f} | {before / again:.2f}"
        print(f"| {name} | {figures} | {'yes' if same else 'NO'} | {counts} |", flush=True)
    return same


def compare(commands: list[list[str]]) -> bool:
    """They start together, since that takes longer than their turns do."""
    groups = [[Process(each, variables) for variables in ({}, PRELOADED, {})] for each in commands]
    cores = sorted(os.sched_getaffinity(0))[-CORES:]
    for process in itertools.chain(*groups):
        process.wait_until_ready()
        process.confine_to(cores)
    # Turns alternate on the same cores, so that a change in the machine's speed meets all.
    for group in groups:
        turns, end = 0, time.monotonic() + LEAST_SECONDS
        while turns < LEAST_TURNS or time.monotonic() < end:
            for process in group:
                process.take_turn()
            turns += 1
    outcomes = [report(*group) for group in groups]
    return all(outcomes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--programs", nargs="*", default=[], help="such as millpond_bench_unchanged"
    )
    parser.add_argument("--libraries", nargs="*", choices=LIBRARIES, default=list(LIBRARIES))
    arguments = parser.parse_args()
    print("| Row | Alone, µs | Preloaded, µs | Gain | Control | Same result | Served / left |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    script = str(Path(__file__).with_name("libraries.py"))
    commands = [[each] for each in arguments.programs]
    commands += [[sys.executable, script, name] for name in arguments.libraries]
    return int(not compare(commands))


if __name__ == "__main__":
    sys.exit(main())
