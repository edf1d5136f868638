"""`bench/run.py --chart`, on made-up figures."""

import json
from pathlib import Path
from xml.etree import ElementTree

from programs import python

RUN = Path(__file__).parents[2] / "bench/run.py"
SVG = "{http://www.w3.org/2000/svg}"


def churn_run(ns):
    figures = {"ns_per_pair": ns, "p99_ns": ns, "peak_held_bytes": 1}
    machine = {"simulated": True}
    return {"machine": machine, "jobs": [{"kind": "churn", "name": "small", "figures": figures}]}


def draw(tmp_path, chart):
    times = {"millpond-raw": 100, "rmm-pool": 5000, "rmm-binning": 1000, "cub": 10000}
    (tmp_path / "run.json").write_text(json.dumps({p: churn_run(ns) for p, ns in times.items()}))
    return python("-B", RUN, "--from-json", "run.json", "--chart", chart, cwd=tmp_path)


def test_each_library_stands_at_its_best_variant_on_a_logarithmic_axis(tmp_path):
    assert draw(tmp_path, "chart.svg").returncode == 0
    svg = ElementTree.parse(tmp_path / "chart.svg").getroot()
    x = {dot[0].text: int(dot.get("cx")) for dot in svg.iter(f"{SVG}circle") if len(dot)}
    assert x.keys() == {"millpond: 100", "RMM: 1,000", "CUB: 10,000"}
    assert x["millpond: 100"] < x["CUB: 10,000"]
    assert abs(x["millpond: 100"] + x["CUB: 10,000"] - 2 * x["RMM: 1,000"]) <= 1
    assert "SIMULATED" in "".join(svg.itertext())


def test_a_path_that_cannot_be_written_is_named(tmp_path):
    result = draw(tmp_path, "missing/chart.svg")
    assert (result.returncode, result.stdout) == (2, "")
    assert "missing/chart.svg" in result.stderr
