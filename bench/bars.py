"""Holds millpond's figures against its bars."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import plan
from plan import DECLARED, MIB, RAW
from results import Results, Rival


@dataclass(frozen=True)
class Bar:
    measure: str
    bar: str
    figure: str = "-"
    against: str = "-"
    ratio: float | None = None
    # None where a figure is lacking.
    met: bool | None = None


def mib(size: float) -> str:
    return f"{size / MIB:,.0f} MiB"


def _time(median: float, p99: float | None) -> str:
    return f"{median:,.0f} ns" if p99 is None else f"{median:,.0f} / {p99:,.0f} ns"


def _name(rival: Rival) -> str:
    return rival.name + ("*" if rival.stands_in else "")


def _speed_up(
    measure: str, factor: float, median_and_p99: tuple[float, float] | None, rival: Rival | None
) -> Bar:
    bar = f">= {factor:g}"
    if median_and_p99 is None:
        return Bar(measure, bar)
    figure = _time(*median_and_p99)
    if rival is None:
        return Bar(measure, bar, figure)
    ratio = rival.figure / median_and_p99[0]
    against = f"{_time(rival.figure, rival.p99)} {_name(rival)}"
    return Bar(measure, bar, figure, against, ratio, ratio >= factor)


def _churn(results: Results) -> Iterator[Bar]:
    for peer, label, factors in (
        (RAW, "churn", plan.CHURN_SPEED_UPS),
        (DECLARED, "declared", plan.DECLARED_SPEED_UPS),
    ):
        for row, factor in factors.items():
            if job := results.job(peer, "churn", row):
                figures = job.get("figures")
                ns = (figures["ns_per_pair"], figures["p99_ns"]) if figures else None
                yield _speed_up(f"{label} {row}", factor, ns, results.best_at_churn(row))


def _third_passes(results: Results, paths: list[str]) -> Iterator[Bar]:
    by_folder: dict[Path, list[Bar]] = {}
    for path in map(Path, paths):
        trace = results.trace(RAW, str(path))
        ns = (trace.ns_per_pair, trace.p99_ns) if trace else None
        bar = _speed_up(f"third pass {path.stem}", 1, ns, results.best_at_trace(str(path)))
        by_folder.setdefault(path.parent, []).append(bar)
    for folder, bars in by_folder.items():
        yield from bars
        ratios = [bar.ratio for bar in bars if bar.ratio is not None]
        mean = geometric_mean(ratios) if len(ratios) == len(bars) else None
        yield Bar(
            f"geometric mean of {folder.name}/",
            f">= {plan.TRACE_SPEED_UP:g}",
            ratio=mean,
            met=None if mean is None else mean >= plan.TRACE_SPEED_UP,
        )


def _first_pass(results: Results, path: str) -> Bar:
    measure, bar = f"first pass {Path(path).stem}", f"<= {plan.FIRST_PASS_FACTOR:g}"
    trace, rival = results.trace(RAW, path), results.async_first_pass(path)
    if trace is None:
        return Bar(measure, bar)
    figure = f"{trace.first_ms:,.1f} ms"
    if rival is None:
        return Bar(measure, bar, figure)
    ratio = trace.first_ms / rival.figure
    against = f"{rival.figure:,.1f} ms {_name(rival)}"
    return Bar(measure, bar, figure, against, ratio, ratio <= plan.FIRST_PASS_FACTOR)


def _footprint(measure: str, held: int, live: int, factor: float) -> Bar:
    allowed = factor * live + plan.SLACK_BYTES
    bar = f"<= {allowed / live:.3f}"
    return Bar(measure, bar, mib(held), f"{mib(live)} live", held / live, held <= allowed)


def _limit(results: Results, path: str) -> Bar:
    measure = f"limit {Path(path).stem}"
    figures = results.figures(RAW, "limit", path)
    if figures is None:
        return Bar(measure, "passes")
    if "out_of_memory" in figures:
        return Bar(measure, "passes", "out of memory", mib(figures["limit_bytes"]), met=False)
    held = max(each["peak_held_bytes"] for each in figures["passes"])
    return _footprint(measure, held, figures["peak_live_bytes"], plan.LIMIT_FACTOR)


def _held(results: Results, path: str, *, first: bool) -> Bar:
    measure = f"held {'first' if first else 'later'} {Path(path).stem}"
    trace = results.trace(RAW, path)
    if trace is None:
        return Bar(measure, "-")
    if first:
        return _footprint(measure, trace.held_bytes[0], trace.live_bytes, plan.FIRST_HELD_FACTOR)
    return _footprint(measure, trace.later_held_bytes, trace.live_bytes, plan.LATER_HELD_FACTOR)


def _scaling(results: Results) -> Iterator[Bar]:
    if results.job(RAW, "churn", plan.MOST_BLOCKS) is None:
        return
    few = results.figures(RAW, "churn", plan.FEW_BLOCKS)
    most = results.figures(RAW, "churn", plan.MOST_BLOCKS)
    measure, bar = f"time at {plan.MOST_BLOCKS}", f"<= {plan.SCALING_FACTOR:g}"
    if few is None or most is None:
        yield Bar(measure, bar)
    else:
        ratio = most["ns_per_pair"] / few["ns_per_pair"]
        figure = _time(most["ns_per_pair"], most["p99_ns"])
        against = f"{_time(few['ns_per_pair'], few['p99_ns'])} at {plan.FEW_BLOCKS}"
        yield Bar(measure, bar, figure, against, ratio, ratio <= plan.SCALING_FACTOR)
    measure, bar = "host bytes a block", f"<= {plan.HOST_BYTES_PER_BLOCK}"
    if most is None:
        yield Bar(measure, bar)
    else:
        size = most["host_bytes_per_block"]
        yield Bar(measure, bar, f"{size:.0f} B", met=size <= plan.HOST_BYTES_PER_BLOCK)


def bars(results: Results) -> Iterator[Bar]:
    """The bars of the rows that millpond was given."""
    paths = [path for path in results.names("trace") if results.job(RAW, "trace", path)]
    yield from _churn(results)
    yield from _third_passes(results, paths)
    yield from (_first_pass(results, path) for path in paths)
    yield from (_limit(results, path) for path in results.names("limit"))
    yield from (_held(results, path, first=True) for path in paths)
    yield from (_held(results, path, first=False) for path in paths)
    yield from _scaling(results)
