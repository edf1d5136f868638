"""Exit, fork and garbage collection."""

import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import millpond
import pytest

EVERYTHING_ALIVE = """
import atexit
import millpond

pool = millpond.DevicePool()
millpond.set_default_pool(pool)
source = millpond.CallbackResource(pool.allocate, lambda *block: pool.deallocate(*block))
millpond.set_default_resource(millpond.TrackingAdaptor(source))
millpond.set_error_handler(lambda report: print(report, file=__import__("sys").stderr))
counted = millpond.statistics("open").__enter__()
stream = millpond.Stream()
declared = pool.declare_stream(stream)
buffers = [
    millpond.Buffer(8, stream=stream),
    millpond.Buffer(8, resource=millpond.CachingPool(source)),
    millpond.Buffer(8, resource=millpond.PinnedPool()),
]
capsule = millpond.Buffer(8).__dlpack__()
atexit.register(lambda: millpond.Buffer(8).to_host())
"""

BUSY_DAEMONS = """
import threading

def churn(resource, started):
    while True:
        millpond.Buffer(8, resource=resource)
        started.set()

for resource in pool, source, millpond.CudaResource():
    started = threading.Event()
    threading.Thread(target=churn, args=(resource, started), daemon=True).start()
    started.wait()
"""


@pytest.mark.simulated
@pytest.mark.parametrize("more", ["", BUSY_DAEMONS], ids=["idle", "busy daemon threads"])
def test_exit_is_silent_with_everything_alive(more, run_python):
    # Each child of a fork starts the driver and ends the interpreter by itself, at little cost.
    repeat = """
import os
import millpond

for _ in range(100):
    if os.fork() == 0:
        break
    assert os.wait()[1] == 0
else:
    raise SystemExit
"""
    assert run_python(repeat + EVERYTHING_ALIVE + more).stderr == ""


def test_forked_child_drops_buffers_without_cuda(native, run_python):
    result = run_python(
        """
        import os, sys, threading, warnings
        import millpond
        from native_library import NativeLibrary

        warnings.simplefilter("ignore", DeprecationWarning)
        native = NativeLibrary(sys.argv[1])
        buffers = [
            millpond.Buffer.from_host(b"data", stream=millpond.Stream(), resource=resource)
            for resource in (millpond.DevicePool(), millpond.PinnedPool(), millpond.CudaResource())
        ]
        buffers[0].use_on(millpond.Stream())
        done = threading.Event()

        def churn():
            while not done.is_set():
                millpond.Buffer("1MiB", stream=millpond.Stream())

        thread = threading.Thread(target=churn)
        with millpond.statistics("forks"):
            thread.start()
            for _ in range(20):
                if os.fork() == 0:
                    buffers.clear()
                    try:
                        millpond.Buffer(8)
                    except millpond.CudaError as error:
                        sys.exit(native.calls_after_fork() or "forked child" not in str(error))
                    sys.exit("the child could allocate")
                status = os.wait()[1]
                if status != 0:
                    break
            done.set()
        assert status == 0
        assert [buffer.to_host() for buffer in buffers] == [b"data"] * 3
        """,
        native.path,
        PYTHONPATH=str(Path(__file__).parent),
        timeout=60,
    )
    assert result.stderr == ""


def test_callbacks_collect_garbage_into_the_same_pool(pool):
    collections = []

    def collect(request):
        collections.append(gc.collect())
        return request.failures < 100_000

    counted = millpond.StatisticsAdaptor(millpond.LimitAdaptor(pool, 64 * 1024))
    resource = millpond.OutOfMemoryAdaptor(counted, collect)

    def litter(_):
        stream = millpond.Stream()
        for _ in range(200):
            cycle = [millpond.Buffer(1024, stream=stream, resource=resource)]
            cycle.append(cycle)
            del cycle

    # Frozen objects are not scanned, which keeps a collection short.
    gc.freeze()
    gc.disable()
    try:
        with ThreadPoolExecutor(8) as workers:
            list(workers.map(litter, range(8), timeout=10))
    finally:
        gc.enable()
        gc.unfreeze()
    gc.collect()
    assert any(collections)
    assert counted.get_allocations_counter() == millpond.Counter(0, 64, 1600)
