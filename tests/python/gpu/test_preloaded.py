"""The preloaded library under real runtimes and tools. tests/preload has each call's contract."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import millpond
import pytest
from programs import need, output, python, write
from torch_harness import needs_torch

PREFIX = ["-m", "millpond", "run", "--preload", "summary"]
RIGHT = "sum 23000997"
ALL_SERVED = "served 6 allocations"


def compiled(folder, *flags):
    source = Path(__file__).with_name("unchanged.cu")
    subprocess.run([need("nvcc"), "-arch=native", *flags, source, "-o", folder / "a"], check=True)
    return folder / "a"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("unchanged"))


@pytest.mark.parametrize("runtime", ["static", "shared"])
@pytest.mark.parametrize("stream", ["legacy", "per-thread"])
def test_every_runtime_is_reached(runtime, stream, tmp_path):
    made = compiled(tmp_path, f"--cudart={runtime}", f"--default-stream={stream}")
    folders = [str(Path(shutil.which("nvcc")).resolve().parents[1] / "lib64")]
    folders += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    result = python(*PREFIX, "--", made, LD_LIBRARY_PATH=os.pathsep.join(folders))
    assert RIGHT in output(result)
    assert ALL_SERVED in result.stderr


def test_limit_is_cudas_own_error(program):
    result = python(*PREFIX, "--limit", "100MiB", "--", program)
    assert (result.returncode, result.stdout) == (1, "cudaErrorMemoryAllocation\n")


def test_overflow_serves_what_the_limit_refuses(program):
    options = "--limit", "100MiB", "--overflow", "1GiB"
    assert RIGHT in output(python(*PREFIX, *options, "--", program))


def test_checking_mode_finds_an_overrun(program):
    result = python(*PREFIX, "--", program, "overrun", MILLPOND_CONF="check:on")
    assert "block of 4000 bytes" in result.stderr


def test_compute_sanitizer_sees_each_block(program):
    checked = [*PREFIX, "--", need("compute-sanitizer"), "--error-exitcode=9", program]
    assert RIGHT in output(python(*checked))
    assert "Invalid __global__ write" in python(*checked, "overrun").stdout


def test_nsight_compute_replays_kernels_on_the_pool(program):
    result = python(*PREFIX, "--", need("ncu"), "--clock-control=none", program)
    if "ERR_NVGPUCTRPERM" in result.stdout:
        pytest.skip("this user may not read the GPU's counters")
    assert RIGHT in output(result)
    assert result.stdout.count("Section: GPU Speed Of Light") == 3
    assert ALL_SERVED in result.stdout + result.stderr


@needs_torch
def test_plug_ins_and_cuda_malloc_share_one_pool(tmp_path):
    pytest.importorskip("cupy")
    source = """
        import cupy, millpond, torch

        MIB = 1 << 20
        pool = millpond.default_pool(0)
        tensor = torch.ones(700 * MIB, dtype=torch.uint8, device="cuda")
        del tensor
        before = pool.usage().live_bytes
        plain = cupy.cuda.runtime.malloc(700 * MIB)
        assert pool.usage().live_bytes == before + 700 * MIB
        cupy.cuda.runtime.free(plain)
        assert cupy.ones(700 * MIB, dtype=cupy.uint8)[-1] == 1
        square = torch.ones(256, 256, device="cuda")
        assert (square @ square)[0, 0] == 256
    """
    write(tmp_path, {"job.py": source})
    output(python(*PREFIX, "--limit", "1GiB", "--", sys.executable, "job.py", cwd=tmp_path))


@needs_torch
def test_frameworks_on_the_drivers_pool_are_served_and_keep_their_figures(tmp_path):
    pytest.importorskip("cupy")
    source = """
        import cupy, torch

        kept = torch.ones(1 << 20, device="cuda")
        torch.empty(1 << 24, device="cuda")
        torch.cuda.empty_cache()
        print(torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated())
        pool = cupy.cuda.MemoryAsyncPool()
        cupy.cuda.set_allocator(pool.malloc)
        array = cupy.ones(1 << 20)
        print(pool.used_bytes(), array.sum(), kept.sum().item())
    """
    write(tmp_path, {"job.py": source})
    backend = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    library = Path(millpond.get_library_dir(), "libmillpond_preload.so")
    alone = python("job.py", cwd=tmp_path, **backend)
    pooled = python(
        "job.py", cwd=tmp_path, LD_PRELOAD=library, MILLPOND_PRELOAD="summary", **backend
    )
    assert output(pooled) == output(alone)
    assert output(pooled).startswith(f"{4 << 20} {68 << 20}\n{12 << 20} ")
    assert "left 0 to CUDA" in pooled.stderr


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs TensorFlow")
@pytest.mark.parametrize("allocator", [None, "cuda_malloc", "cuda_malloc_async"])
def test_tensorflow_keeps_to_a_limit(allocator, tmp_path):
    source = """
        import millpond, tensorflow as tf

        tf.config.set_soft_device_placement(False)
        with tf.device("GPU:0"):
            ones = tf.ones(1 << 25, tf.float64)
            assert float(tf.reduce_sum(tf.cumsum(ones) - ones)) == sum(range(1 << 25))
            print("pooled", millpond.default_pool(0).usage().live_bytes >= 8 << 25)
            try:
                tf.ones(1 << 30, tf.float64)
            except tf.errors.ResourceExhaustedError:
                print("refused", float(tf.reduce_sum(ones)))
    """
    write(tmp_path, {"job.py": source})
    command = *PREFIX, "--limit", "4GiB", "--", sys.executable, "job.py"
    result = python(*command, cwd=tmp_path, TF_GPU_ALLOCATOR=allocator)
    assert f"refused {1 << 25}" in output(result)
    # Its own cache may map pages by itself, as many as `cuMemGetInfo` offers.
    assert allocator is None or "pooled True" in result.stdout
