"""The benchmark's verdicts, and how it treats workers that fail. It needs no framework."""

import json
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "bench"))
from frameworks import command, crew, search, table

WORKER = """
import json, sys
for line in sys.stdin:
    request, arguments = json.loads(line)
    mode = arguments.get("mode") or mode
    if (mode, request, arguments.get("name")) == ("expandable", "results", "decoder"):
        sys.exit("last words")
    if (mode, request) == ("control", "turn"):
        sys.stdin.read()
    seconds = 1.02 if mode == "millpond" else 1.0
    answer = dict(device="GPU", torch="2", digest="d", live=100, held=110, seconds=seconds, batch=3)
    print(json.dumps(answer), flush=True)
"""


def verdicts(part, name="decoder", **answers):
    start = {mode: {"device": "GPU", "torch": "2"} for mode in answers}
    run = {"start": start, "seconds": 1, "limit_gib": 8, "workloads": {name: {part: answers}}}
    rows = [line for line in table.table(run).splitlines() if line.startswith(f"| {name}")]
    return [row.split("|")[-2].strip(" *") for row in rows]


@pytest.mark.parametrize("most", [0, 1, 15, 32, 33, 100])
def test_search_finds_the_largest_batch(most):
    assert search.largest(lambda batch: batch <= most, guess=16) == most


@pytest.mark.parametrize(("ours", "verdict"), [(1.009, "met"), (1.011, "missed")])
def test_time_is_held_against_the_better_peer(ours, verdict):
    times = {"default": 2.0, "expandable": 1.0, "millpond": ours, "control": 0.5}
    answers = {mode: {"steps": 1, "turns": [time, 3 * time]} for mode, time in times.items()}
    assert verdicts("time", **answers) == [verdict]


def test_memory_digests_and_batches_are_held_against_their_bars():
    peer = {"live": 100, "held": 187, "digest": "a", "batch": 9}
    good = peer | {"held": 112}
    bad = {"live": 105, "held": 113, "digest": "b", "batch": 8}
    for ours, verdict in ((good, "met"), (bad, "missed")):
        assert verdicts("memory", "pipeline", default=peer, millpond=ours) == [verdict] * 2
        assert verdicts("results", default=peer, millpond=ours) == [verdict]
        assert verdicts("batch", default=peer, millpond=ours) == [verdict]
    assert verdicts("batch", default=peer, expandable={"error": "x"}, millpond=good) == ["-"]


def test_workers_that_crash_or_hang_are_shown_and_the_rest_go_on(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(crew, "WORKER", [sys.executable, "-S", "-c", WORKER])
    options = ["--workloads", "decoder", "graph", "--seconds", "0.01", "--timeout", "1"]
    monkeypatch.setattr(sys, "argv", ["run.py", *options, "--json", str(tmp_path / "run.json")])
    assert command.main() == 1
    printed = capsys.readouterr().out
    assert "expandable failed (decoder, results): 'ended with status 1: last words'" in printed
    assert "control failed (decoder, time): 'timed out'" in printed
    assert "| graph | Step, ms | 333.333 | 333.333 | 340.000 | failed | 1.020 ± 0.000" in printed
    figures = json.loads((tmp_path / "run.json").read_text())
    assert figures["workloads"]["graph"]["batch"]["expandable"]["batch"] == 3
