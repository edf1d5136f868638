"""Writes the results of a run as Markdown."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import plan
from bars import bars
from plan import FLOOR, MIB, RAW, Json
from results import STAND_INS, Results, TraceFigures, pages_moved_by_pass
from toolkit import toolkit_bars, toolkit_tables

LONGEST_CAUSE = 400


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    if body := list(rows):
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body)]
        yield "\n".join([f"## {title}", "", *lines])


def _series(values: Iterable[float], style: str = ",.0f") -> str:
    return " / ".join(format(value, style) for value in values)


def _heading(results: Results) -> str:
    machine = results.machine()
    if machine is None:
        return "# Nothing was measured: no program reached a GPU"
    if machine["simulated"]:
        return "# SIMULATED DRIVER: no time below is a GPU result"
    major, minor = divmod(machine["driver_version"] // 10, 100)
    return f"# {machine['device']}, driver for CUDA {major}.{minor}, {machine['cores']} cores"


def _bars(results: Results) -> Iterator[str]:
    verdicts = {True: "met", False: "MISSED", None: "NO FIGURE"}
    rows = [
        (
            bar.measure,
            bar.figure,
            bar.against,
            "-" if bar.ratio is None else f"{bar.ratio:.3f}",
            bar.bar,
            verdicts[bar.met],
        )
        for bar in (*bars(results), *toolkit_bars(results))
    ]
    met = sum(row[-1] == verdicts[True] for row in rows)
    header = ("Measure", "millpond", "Against", "Ratio", "Bar", "Result")
    yield from _table(f"Bars: {met} of {len(rows)} met", header, rows)
    if rows:
        yield "Times in ns are for a free and allocate pair: median / p99."
    if any(row[2].endswith("*") for row in rows):
        yield f"\\* Stands in for a missing peer. Not from this run: {STAND_INS['source']}."


def _row(job: Json) -> str:
    return f"{job['kind']} {Path(job['name']).stem}"


def _failure(peer: str, scope: str, cause: str) -> str:
    return f"- {peer}, {scope}: {' '.join(cause.split())[:LONGEST_CAUSE]}"


def _failures(results: Results) -> Iterator[str]:
    lines = []
    for peer, run in results.by_peer.items():
        # Errors that differ only in their numbers are told once.
        by_cause: dict[str, list[Json]] = {}
        for job in run["jobs"]:
            if "error" in job:
                by_cause.setdefault(re.sub(r"\d+", "", job["error"]), []).append(job)
            elif refusal := job["figures"].get("out_of_memory"):
                lines.append(_failure(peer, _row(job), refusal))
        for jobs in by_cause.values():
            scope = "every row" if len(jobs) == len(run["jobs"]) else ", ".join(map(_row, jobs))
            lines.append(_failure(peer, scope, jobs[0]["error"]))
    left_out = [peer for peer in plan.RIVALS if peer not in results.by_peer]
    if left_out and (results.names("churn") or results.names("trace")):
        lines.append(f"- Not asked for: {', '.join(left_out)}")
    if lines:
        yield "\n".join(["## Missing or failed", "", *lines])


def _by_peer(
    results: Results, title: str, names: Sequence[str], cell: Callable[[str, str], str | None]
) -> Iterator[str]:
    rows = [(peer, [cell(peer, name) for name in names]) for peer in results.by_peer]
    return _table(
        title,
        ["Peer", *(Path(name).stem for name in names)],
        [[peer, *(text or "-" for text in cells)] for peer, cells in rows if any(cells)],
    )


def _churn(results: Results) -> Iterator[str]:
    def time(peer: str, row: str) -> str | None:
        figures = results.figures(peer, "churn", row)
        return _series((figures["ns_per_pair"], figures["p99_ns"])) if figures else None

    def held(peer: str, row: str) -> str | None:
        figures = results.figures(peer, "churn", row)
        return f"{figures['peak_held_bytes'] / MIB:,.0f}" if figures and peer != FLOOR else None

    names = [row for row in (*plan.CHURN, *plan.SCALING) if row in results.names("churn")]
    yield from _by_peer(results, "Churn: ns per pair, median / p99", names, time)
    if FLOOR in results.by_peer:
        yield f"`{FLOOR}` allocates nothing: it only asks the driver what a raw handle requires."
    yield from _by_peer(results, "Churn: peak held MiB (RMM's is preallocated)", names, held)


def _traces(results: Results) -> Iterator[str]:
    def table(title: str, text: Callable[[TraceFigures], str]) -> Iterator[str]:
        def cell(peer: str, path: str) -> str | None:
            trace = results.trace(peer, path)
            return text(trace) if trace else None

        return _by_peer(results, title, results.names("trace"), cell)

    yield from table(
        "Traces: third pass, ns per pair, median / p99",
        lambda trace: _series((trace.ns_per_pair, trace.p99_ns)),
    )
    yield from table(
        "Traces: first pass, ms (number of fresh allocators)",
        lambda trace: f"{trace.first_ms:,.1f} ({trace.repeats})",
    )
    yield from table(
        "Traces: peak held over live, first pass / later passes (RMM's is preallocated)",
        lambda trace: _series(
            (held / trace.live_bytes for held in (trace.held_bytes[0], trace.later_held_bytes)),
            ".3f",
        ),
    )


def _pages(results: Results) -> Iterator[str]:
    def row(path: str) -> list[str]:
        cells = ["-"] * 5
        if trace := results.trace(RAW, path):
            cells[:3] = [
                _series(size / MIB for size in trace.held_bytes),
                f"{trace.device_bytes[-1] / MIB:,.0f}",
                _series(trace.pages_moved),
            ]
        if passes := (results.figures(RAW, "limit", path) or {}).get("passes"):
            cells[3:] = [
                _series(pages_moved_by_pass(passes)),
                _series(each["milliseconds"] for each in passes),
            ]
        return [Path(path).stem, *cells]

    paths = dict.fromkeys([*results.names("trace"), *results.names("limit")])
    yield from _table(
        "millpond, pass by pass",
        ("Trace", "Held MiB", "Device's count", "Pages moved", "Moved under limit", "Its ms"),
        [row(path) for path in paths if RAW in results.by_peer],
    )


def _toolkit(results: Results) -> Iterator[str]:
    for title, header, rows, note in toolkit_tables(results):
        yield from _table(title, header, rows)
        if rows:
            yield note


def report(by_peer: dict[str, Json]) -> str:
    results = Results(by_peer)
    everything = (_bars, _failures, _churn, _traces, _pages, _toolkit)
    parts = everything if results.machine() else (_failures,)
    return "\n\n".join([_heading(results), *(text for part in parts for text in part(results))])
