"""The bars and tables of the rows beside the device pool: pinned memory, adaptors and sorting."""

from collections.abc import Iterator
from math import sqrt
from statistics import stdev

import plan
from bars import Bar, mib
from plan import PINNED, RECORDING, SORT, STATISTICS, Json
from results import Results

Table = tuple[str, tuple[str, ...], list[tuple[str, ...]], str]


def _measured(results: Results, kind: str, name: str) -> dict[str, Json]:
    found = {peer: results.figures(peer, kind, name) for peer in results.by_peer}
    return {peer: figures for peer, figures in found.items() if figures}


def _first_block(results: Results) -> Iterator[Bar]:
    if results.job(PINNED, "pinned", plan.FIRST_BLOCK) is None:
        return
    found = _measured(results, "pinned", plan.FIRST_BLOCK)
    for measure, key, unit, factor in (
        ("first GiB pinned", "milliseconds", "ms", plan.PINNING_SPEED_UP),
        ("its copy to the device", "to_device_gb_per_s", "GB/s", plan.BANDWIDTH_FACTOR),
        ("its copy to the host", "to_host_gb_per_s", "GB/s", plan.BANDWIDTH_FACTOR),
    ):
        bar = f">= {factor:g}"
        if PINNED not in found or plan.MALLOC_HOST not in found:
            yield Bar(measure, bar)
            continue
        ours, theirs = found[PINNED][key], found[plan.MALLOC_HOST][key]
        ratio = theirs / ours if unit == "ms" else ours / theirs
        against = f"{theirs:,.1f} {unit} {plan.MALLOC_HOST}"
        yield Bar(measure, bar, f"{ours:,.1f} {unit}", against, ratio, ratio >= factor)


def _staging(results: Results) -> Iterator[Bar]:
    if results.job(PINNED, "staging", "loop") is None:
        return
    measure, bar = "pinned staging", f">= {plan.STAGING_SPEED_UP:g}"
    rivals = _measured(results, "staging", "loop")
    ours = rivals.pop(PINNED, None)
    if ours is None or not rivals:
        yield Bar(measure, bar)
        return

    def text(figures: Json) -> str:
        return f"{figures['ns_per_pair']:,.0f} / {figures['p99_ns']:,.0f} ns"

    name, best = min(rivals.items(), key=lambda rival: rival[1]["ns_per_pair"])
    ratio = best["ns_per_pair"] / ours["ns_per_pair"]
    met = ratio >= plan.STAGING_SPEED_UP
    # A library that is missing might have been the best.
    complete = {plan.PEERS[peer].library for peer in rivals} >= {"rmm", "pytorch_host"}
    verdict = met if complete or not met else None
    yield Bar(measure, bar, text(ours), f"{text(best)} {name}", ratio, verdict)


def _statistics(results: Results) -> Iterator[Bar]:
    for name, workload in plan.ADAPTED.items():
        if workload.threads > 1 or results.job(STATISTICS, "statistics", name) is None:
            continue
        measure, bar = f"statistics {name}", f"<= {plan.STATISTICS_FACTOR:.3f}"
        ours = results.figures(STATISTICS, "statistics", name)
        theirs = results.figures(plan.RMM_STATISTICS, "statistics", name)
        if ours is None or theirs is None or theirs["added_ns"] <= 0:
            yield Bar(measure, bar)
            continue
        ratio = ours["added_ns"] / theirs["added_ns"]
        figure, against = (f"{each['added_ns']:+,.1f} ns" for each in (ours, theirs))
        yield Bar(measure, bar, figure, f"{against} rmm", ratio, ratio <= plan.STATISTICS_FACTOR)


def _recording(results: Results) -> Iterator[Bar]:
    for name in plan.RECORDED:
        if results.job(RECORDING, "recording", name) is None:
            continue
        measure, bar = f"recorded pair {name}", f"<= {plan.RECORDING_FACTOR:g}"
        found = _measured(results, "recording", name)
        if len(found) < 2:
            yield Bar(measure, bar)
            continue
        ours, theirs = (
            found[peer]["bare_ns"] + found[peer]["added_ns"]
            for peer in (RECORDING, plan.RMM_LOGGING)
        )
        met = ours <= theirs * plan.RECORDING_FACTOR
        yield Bar(measure, bar, f"{ours:,.0f} ns", f"{theirs:,.0f} ns rmm", ours / theirs, met)


def _sort(results: Results) -> Iterator[Bar]:
    if results.job(SORT, "sort", "growing") is None:
        return
    figures = results.figures(SORT, "sort", "growing")
    if figures is None:
        yield Bar("growing sort", "<= 1")
        return
    ours, theirs = (figures["turn_milliseconds"][name] for name in ("millpond", "rmm-pool"))
    differences = [a - b for a, b in zip(ours, theirs, strict=True)]
    error = stdev(differences) * sqrt(len(differences)) if len(differences) > 1 else 0
    noise, ratio = 2 * error / sum(theirs), sum(ours) / sum(theirs)
    yield Bar(
        "growing sort",
        f"<= 1 + {noise:.3f} of noise",
        f"{sum(ours):,.0f} ms",
        f"{sum(theirs):,.0f} ms rmm-pool",
        ratio,
        ratio <= 1 + noise,
    )


def toolkit_bars(results: Results) -> Iterator[Bar]:
    for row in (_first_block, _staging, _statistics, _recording, _sort):
        yield from row(results)


def toolkit_tables(results: Results) -> Iterator[Table]:
    """Each is a title, a header, the rows and a note."""
    yield (
        "The first GiB of pinned memory",
        ("Peer", "ms, each fresh allocator", "To device GB/s", "To host GB/s"),
        [
            (
                peer,
                " / ".join(f"{each:,.0f}" for each in figures["each_milliseconds"]),
                f"{figures['to_device_gb_per_s']:.1f}",
                f"{figures['to_host_gb_per_s']:.1f}",
            )
            for peer, figures in _measured(results, "pinned", plan.FIRST_BLOCK).items()
        ],
        "The bars take the median.",
    )
    yield (
        "Pinned staging: allocate, fill, copy and free",
        ("Peer", "Allocator ns", "p99", "In the first pass", "Whole step ns", "Pinned"),
        [
            (
                peer + (" (waits)" if figures["host_must_wait"] else ""),
                *(
                    f"{figures[key]:,.0f}"
                    for key in ("ns_per_pair", "p99_ns", "cold_ns_per_pair", "loop_ns_per_step")
                ),
                mib(figures["pinned_bytes"]),
            )
            for peer, figures in _measured(results, "staging", "loop").items()
        ],
        "Allocator time is the mean of a pass, and the median over the passes. A peer that waits"
        " hands out blocks that are still being copied, so the loop synchronises before it fills"
        " one; only the whole step counts that.",
    )
    for kind in ("statistics", "recording"):
        yield (
            f"The {kind} adaptor: ns per pair",
            ("Upstream", "Peer", "Without it", "Added", "Quartiles of the turns"),
            [
                (
                    name,
                    peer,
                    f"{figures['bare_ns']:,.1f}",
                    f"{figures['added_ns']:+,.1f}",
                    f"{figures['lower_quartile_ns']:+,.1f} to {figures['upper_quartile_ns']:+,.1f}",
                )
                for name in plan.ADAPTED
                for peer, figures in _measured(results, kind, name).items()
            ],
            "Each adaptor is over its own library's pool, or over an upstream that does nothing.",
        )
    yield (
        "The growing sort",
        ("Temporaries from", "Sorts", "ms"),
        [
            (name, f"{figures['sorts']:,}", f"{sum(turns):,.0f}")
            for figures in _measured(results, "sort", "growing").values()
            for name, turns in figures["turn_milliseconds"].items()
        ],
        "The two pools take turns in one process. Noise is two standard errors of the difference.",
    )
