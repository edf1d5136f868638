"""cuDF, and pandas under cudf.pandas, on the pool."""

import importlib.util
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import millpond
import pytest
from programs import MIB, isolated, output, python, write

ADVICE = "MILLPOND_CONF=overflow:"
ROWS = 1 << 24
# It holds 512 MiB at the end, and a step that fell back to the CPU would raise.
JOB = f"""
    import millpond, numpy, pandas

    table = pandas.DataFrame({{"a": numpy.arange({ROWS})}})
    for name in "bcd":
        table[name] = table["a"] + 1
    print(int(table["d"].sum()), millpond.default_pool(0).usage().live_host_bytes > 0)
"""
SUM = ROWS * (ROWS + 1) // 2

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("cudf"), reason="needs cuDF")


def run_job(folder, *options):
    write(folder, {"job.py": JOB})
    command = "-m", "millpond", "run", *options, "-m", "cudf.pandas", "job.py"
    return python(*command, cwd=folder, CUDF_PANDAS_FAIL_ON_FALLBACK=1)


def test_cudf_pandas_is_on_the_pool_and_told_of_overflow(tmp_path):
    result = run_job(tmp_path, "--record", "job.csv")
    assert output(result) == f"{SUM} False\n"
    assert result.stderr.count(ADVICE) == 1
    assert f",{8 * ROWS}," in (tmp_path / "job.csv").read_text()


def test_cudf_pandas_exceeds_a_limit_only_with_overflow(tmp_path):
    assert "limit" in run_job(tmp_path, "--limit", "256MiB").stderr.partition("Traceback")[2]
    result = run_job(tmp_path, "--limit", "256MiB", "--overflow", "2GiB")
    assert output(result) == f"{SUM} True\n"
    assert ADVICE not in result.stderr


@isolated("cudf")
def test_threads_write_and_read_files_and_share_the_pool_with_cupy():
    millpond.install()
    import cudf
    import cupy

    def round_trip(kind):
        table = cudf.DataFrame({"number": cupy.arange(MIB)})
        table["text"] = table["number"].astype(str)
        with tempfile.TemporaryDirectory() as folder:
            getattr(table, f"to_{kind}")(Path(folder, "table"), index=False)
            again = getattr(cudf, f"read_{kind}")(Path(folder, "table"))
        return int(again["number"].sum()), int(again["text"].astype(int).sum())

    with ThreadPoolExecutor() as threads:
        sums = list(threads.map(round_trip, ["parquet", "orc", "csv"] * 2))
    assert sums == [(sum(range(MIB)),) * 2] * 6

    # cuDF's import gave CuPy an allocator of RMM's.
    before = millpond.default_pool(0).usage().live_bytes
    array = cupy.empty(64 * MIB, cupy.uint8)
    assert millpond.default_pool(0).usage().live_bytes - before == array.nbytes
