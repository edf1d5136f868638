"""Makes a race between two streams certain, with CuPy's streams and memsets."""

import time

from programs import MIB

# Two blocks don't fit, so the second must take the first one's pages.
LIMIT = 64 * MIB
SIZE = 48 * MIB


def write_late(stream, pointer):
    """Queues a write that runs half a second from now."""
    import cupy

    stream.launch_host_func(time.sleep, 0.5)
    cupy.cuda.runtime.memsetAsync(pointer, 0xAA, SIZE, stream.ptr)


def expect_write_survives(stream, pointer):
    import cupy
    import numpy

    runtime = cupy.cuda.runtime
    runtime.memsetAsync(pointer, 0xBB, SIZE, stream.ptr)
    runtime.deviceSynchronize()
    seen = numpy.empty(SIZE, "u1")
    runtime.memcpy(seen.ctypes.data, pointer, SIZE, runtime.memcpyDeviceToHost)
    assert (seen == 0xBB).all(), "work queued before the free wrote to the block's next owner"
