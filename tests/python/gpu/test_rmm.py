import millpond
import pytest
from programs import MIB, isolated
from races import LIMIT, SIZE, expect_write_survives, write_late


@isolated("rmm")
def test_buffers_come_from_the_pool_and_fail_with_rmms_error():
    import rmm

    older = rmm.DeviceBuffer.to_device(b"older")
    millpond.install(limit=LIMIT)
    pool = millpond.default_pool(0)
    buffer = rmm.DeviceBuffer(size=SIZE)
    assert pool.usage().live_bytes == SIZE
    with pytest.raises(MemoryError, match=r"out_of_memory.*limit"):
        rmm.DeviceBuffer(size=SIZE)
    assert older.tobytes() == b"older"
    del older, buffer
    assert pool.usage().live_bytes == 0
    assert rmm.DeviceBuffer(size=0).size == 0
    assert rmm.DeviceBuffer.to_device(b"newer").tobytes() == b"newer"
    rmm.alive_at_exit = rmm.DeviceBuffer(size=MIB)


@isolated("rmm", "cupy")
def test_buffer_freed_on_a_held_stream_is_not_reused_early():
    millpond.install(limit=LIMIT)
    import cupy
    import rmm
    from rmm.pylibrmm.stream import Stream

    first, second = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    buffer = rmm.DeviceBuffer(size=SIZE, stream=Stream(first))
    write_late(first, buffer.ptr)
    del buffer
    assert not first.done, "the free waited for the stream"
    buffer = rmm.DeviceBuffer(size=SIZE, stream=Stream(second))
    expect_write_survives(second, buffer.ptr)
