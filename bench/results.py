"""Looks figures up in the raw results of a run."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from plan import ASYNC, RIVALS, Json

STAND_INS: Json = json.loads(Path(__file__).with_name("stand_ins.json").read_text())


@dataclass(frozen=True)
class Rival:
    name: str
    figure: float
    p99: float | None = None
    stands_in: bool = False


@dataclass(frozen=True)
class TraceFigures:
    """Times are medians over the fresh allocators, and counts the worst of them."""

    live_bytes: int
    repeats: int
    first_ms: float
    ns_per_pair: float
    p99_ns: float
    # The peak within each pass.
    held_bytes: list[int]
    # What the device lacked at the end of each pass.
    device_bytes: list[int]
    pages_moved: list[int]

    @property
    def later_held_bytes(self) -> int:
        return max(self.held_bytes[1:])


def pages_moved_by_pass(passes: list[Json]) -> list[int]:
    totals = [each.get("pages_moved", 0) for each in passes]
    return [after - before for before, after in zip([0, *totals], totals, strict=False)]


class Results:
    def __init__(self, by_peer: dict[str, Json]) -> None:
        self.by_peer = by_peer

    def machine(self) -> Json | None:
        return next((run["machine"] for run in self.by_peer.values() if run["machine"]), None)

    def names(self, kind: str) -> list[str]:
        """The jobs of a kind that any peer was given."""
        jobs = (job for run in self.by_peer.values() for job in run["jobs"])
        return list(dict.fromkeys(job["name"] for job in jobs if job["kind"] == kind))

    def job(self, peer: str, kind: str, name: str) -> Json | None:
        jobs = self.by_peer.get(peer, {}).get("jobs", [])
        return next((job for job in jobs if (job["kind"], job["name"]) == (kind, name)), None)

    def figures(self, peer: str, kind: str, name: str) -> Json | None:
        return (self.job(peer, kind, name) or {}).get("figures")

    def trace(self, peer: str, path: str) -> TraceFigures | None:
        figures = self.figures(peer, "trace", path)
        if figures is None:
            return None
        runs = figures["runs"]
        passes = list(zip(*runs, strict=True))
        return TraceFigures(
            live_bytes=figures["peak_live_bytes"],
            repeats=len(runs),
            first_ms=median(run["milliseconds"] for run in passes[0]),
            ns_per_pair=median(run["ns_per_pair"] for run in passes[-1]),
            p99_ns=figures["p99_ns"],
            held_bytes=[max(run["peak_held_bytes"] for run in each) for each in passes],
            device_bytes=[max(run["device_bytes"] for run in each) for each in passes],
            pages_moved=[max(each) for each in zip(*map(pages_moved_by_pass, runs), strict=True)],
        )

    def best_at_churn(self, row: str) -> Rival | None:
        rivals = []
        for peer in RIVALS:
            if figures := self.figures(peer, "churn", row):
                rivals.append(Rival(peer, figures["ns_per_pair"], figures["p99_ns"]))
            elif figure := STAND_INS["churn_ns"].get(row, {}).get(peer):
                rivals.append(Rival(peer, figure, stands_in=True))
        return _best(rivals)

    def best_at_trace(self, path: str) -> Rival | None:
        rivals = [
            Rival(peer, trace.ns_per_pair, trace.p99_ns)
            for peer in RIVALS
            if (trace := self.trace(peer, path))
        ]
        # Only the best figure was recorded, so it stands in for whichever peer is missing.
        figure = STAND_INS["third_pass_ns"].get(Path(path).stem)
        if figure and len(rivals) < len(RIVALS):
            rivals.append(Rival("best peer", figure, stands_in=True))
        return _best(rivals)

    def async_first_pass(self, path: str) -> Rival | None:
        if trace := self.trace(ASYNC, path):
            return Rival(ASYNC, trace.first_ms)
        figure = STAND_INS["async_first_pass_ms"].get(Path(path).stem)
        return Rival(ASYNC, figure, stands_in=True) if figure else None


def _best(rivals: list[Rival]) -> Rival | None:
    return min(rivals, key=lambda rival: rival.figure, default=None)
