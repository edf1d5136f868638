#!/usr/bin/env python3
"""Measures millpond beside its peers, and prints its bars and the full tables as Markdown.

Exits with 1 if nothing could be measured or a row of millpond failed. A missed bar is no failure.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from chart import chart
from measure import measure
from plan import FLOOR, PEERS, ROWS, SORT, Budget, Json, jobs_for
from programs import ROOT, build
from report import report
from results import Results
from rounds import is_repeated, merge


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise ValueError(text)
    return value


def parse_arguments() -> argparse.Namespace:
    peers = list(dict.fromkeys([*(peer.library for peer in PEERS.values()), *PEERS]))
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--peers", nargs="+", choices=peers, default=peers, metavar="PEER", help=", ".join(peers))
    add("--rows", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help=", ".join(ROWS))
    add(
        "--traces",
        nargs="+",
        type=Path,
        default=[ROOT / "examples/traces"],
        metavar="PATH",
        help="CSV files, or folders with CSV files at any depth (default: examples/traces)",
    )
    add(
        "--repeats",
        type=positive,
        default=Budget.repeats,
        metavar="N",
        help="the most fresh allocators for each trace and peer (default: %(default)s)",
    )
    add(
        "--rounds",
        type=positive,
        default=3,
        metavar="N",
        help="how often the peers take their turns (default: %(default)s)",
    )
    add(
        "--trace-seconds",
        type=float,
        default=Budget.trace_seconds,
        metavar="S",
        help="the time for those repeats (default: %(default)s)",
    )
    add(
        "--timeout",
        type=positive,
        default=Budget.timeout_seconds,
        metavar="S",
        help="ends a job that hangs; a peer is dropped after two (default: %(default)s)",
    )
    add(
        "--sort-step",
        type=positive,
        default=Budget.sort_step,
        metavar="N",
        help="by how much the sorted prefix grows; 5 makes 100,000 sorts (default: %(default)s)",
    )
    add("--json", type=Path, metavar="FILE", help="keep the raw figures")
    add("--chart", type=Path, metavar="FILE", help="draw the main figures as SVG")
    add("--from-json", type=Path, metavar="FILE", help="only print the tables of an earlier run")
    add("--bin", type=Path, metavar="DIR", help="run these programs, and build nothing")
    add(
        "--build-dir",
        type=Path,
        default=ROOT / "build/benchmark",
        metavar="DIR",
        help="where to build",
    )
    add("--install-torch", action="store_true", help="fetch PyTorch (530 MB) if there is none")
    arguments = parser.parse_args()

    traces = []
    for path in arguments.traces:
        found = (
            [path] if path.is_file() else sorted(path.rglob("*.csv"), key=lambda f: (f.parent, f))
        )
        if not found:
            parser.error(f"no trace at {path}")
        traces += found
    arguments.traces = list(dict.fromkeys(traces))
    return arguments


def run(arguments: argparse.Namespace) -> dict[str, Json]:
    budget = Budget(
        arguments.repeats, arguments.trace_seconds, arguments.timeout, arguments.sort_step
    )
    work = {
        name: jobs
        for name, peer in PEERS.items()
        if name in arguments.peers or peer.library in arguments.peers
        if (jobs := jobs_for(peer, arguments.rows, arguments.traces, budget))
    }
    if arguments.json:
        arguments.json.touch()
    libraries = dict.fromkeys(PEERS[name].library for name in work)
    programs = arguments.bin or build(
        arguments.build_dir, libraries, install_torch=arguments.install_torch
    )
    results: dict[str, Json] = {}
    rounds: dict[str, list[Json]] = {name: [] for name in work}
    for _ in range(arguments.rounds):
        for name, jobs in work.items():
            start = time.monotonic()
            rounds[name].append(measure(PEERS[name], programs.resolve(), jobs))
            results[name] = merge(rounds[name])
            print(f"{name}: {time.monotonic() - start:.1f} s", file=sys.stderr, flush=True)
            # After each peer, so that a run that is cut short leaves its figures.
            if arguments.json:
                arguments.json.write_text(json.dumps(results) + "\n")
        work = {name: list(filter(is_repeated, jobs)) for name, jobs in work.items()}
    return results


def main() -> int:
    arguments = parse_arguments()
    try:
        # A bad path should fail before any GPU time is spent.
        if arguments.chart:
            arguments.chart.touch()
        saved = arguments.from_json
        results = json.loads(saved.read_text()) if saved else run(arguments)
    except (OSError, json.JSONDecodeError) as error:
        print(error, file=sys.stderr)
        return 2
    print(report(results))
    if arguments.chart:
        arguments.chart.write_text(chart(Results(results)))
    own = [name for name in results if PEERS[name].library == "millpond" and name != FLOOR]
    own += [SORT] if SORT in results else []
    failed = any("error" in job for name in own for job in results[name]["jobs"])
    return int(failed or not any(each["machine"] for each in results.values()))


if __name__ == "__main__":
    sys.exit(main())
