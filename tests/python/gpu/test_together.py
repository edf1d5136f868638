import os

import millpond
import pytest
from programs import MIB, isolated, output, python, write


@isolated("cupy", "torch", "numba_cuda")
def test_frameworks_take_turns_in_one_small_pool_and_are_all_counted():
    millpond.install(limit="1GiB")
    import cupy
    import torch
    from numba import cuda

    makers = [
        lambda size: cupy.zeros(size, "u1"),
        lambda size: torch.zeros(size, dtype=torch.uint8, device="cuda"),
        lambda size: cuda.device_array(size, "u1"),
    ]
    for index in 0, 1, 2, 0, 2, 1, 0:
        array = makers[index](900 * MIB)
        usage = millpond.default_pool(0).usage()
        assert 900 * MIB <= usage.live_bytes <= usage.held_bytes <= 1024 * MIB, (index, usage)
        del array

    with millpond.statistics() as stats:
        arrays = [make(100 * MIB) for make in makers]
        arrays.clear()
    assert 300 * MIB <= stats.peak_bytes < 301 * MIB, stats


@isolated("cupy")
def test_alone_headroom_stays_free_when_the_pool_is_full():
    millpond.install(headroom="512MiB")
    import cupy

    arrays = []
    for size in 1024 * MIB, 16 * MIB:
        with pytest.raises(millpond.OutOfMemoryError):
            while True:
                arrays.append(cupy.empty(size, "u1"))
    assert arrays, "the card was full to begin with"
    cupy.cuda.runtime.free(cupy.cuda.runtime.malloc(256 * MIB))


@isolated("cupy", "torch")
def test_too_late_for_pytorch_changes_nothing():
    import cupy
    import torch

    torch.empty(1, device="cuda")
    allocator = cupy.cuda.get_allocator()
    with pytest.raises(RuntimeError, match=r"too late.*millpond run"):
        millpond.install(limit="1GiB")
    assert cupy.cuda.get_allocator() == allocator
    assert "MILLPOND_CONF" not in os.environ


@isolated("cupy", "torch", "numba_cuda")
def test_installing_leaves_the_driver_uninitialised():
    millpond.install(limit="50%")
    import cupy  # noqa: F401
    import numba.cuda  # noqa: F401
    import torch  # noqa: F401
    from cuda.bindings import driver

    assert driver.cuCtxGetCurrent()[0] == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED


SCRIPT = """
import multiprocessing, sys
import cupy

def refuses():
    cupy.empty(32 << 20, "u1")
    try:
        cupy.empty(128 << 20, "u1")
    except cupy.cuda.memory.OutOfMemoryError:
        return True
    return False

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(refuses(), pool.apply(refuses), {"torch", "numba", "rmm"} & set(sys.modules))
"""


def test_run_limits_a_script_and_its_child_and_imports_no_other_framework(tmp_path):
    pytest.importorskip("cupy")
    write(tmp_path, {"job.py": SCRIPT})
    result = python("-m", "millpond", "run", "--limit", "64MiB", tmp_path / "job.py")
    assert output(result) == "True True set()\n"
