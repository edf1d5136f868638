import gc
import pickle

import millpond
import pytest
from programs import MIB, isolated, output, python
from races import LIMIT, SIZE, expect_write_survives, write_late


def installed_cuda(**options):
    millpond.install(**options)
    from numba import cuda

    return cuda


def address(array):
    return array.__cuda_array_interface__["data"][0]


def live_bytes():
    return millpond.default_pool(0).usage().live_bytes


@isolated("numba_cuda")
def test_arrays_come_from_the_pool_and_views_keep_them():
    import numpy

    cuda = installed_cuda(limit=LIMIT)
    numbers = numpy.arange(SIZE // 8)
    view = cuda.to_device(numbers)[5:10]
    assert live_bytes() == SIZE
    free, total = cuda.current_context().get_memory_info()
    assert (free, total) == (LIMIT - SIZE, LIMIT)
    assert view.copy_to_host().tolist() == [5, 6, 7, 8, 9]
    with pytest.raises(cuda.cudadrv.driver.CudaAPIError) as caught:
        cuda.device_array(SIZE, "u1")
    assert isinstance(caught.value, millpond.OutOfMemoryError)
    assert caught.value.code == 2
    with cuda.defer_cleanup():
        del view
        gc.collect()
        assert live_bytes() == SIZE, "freed in spite of defer_cleanup"
    assert live_bytes() == 0
    assert cuda.device_array(0).size == 0
    assert cuda.pinned_array(8).size == 8
    millpond.numba.install()


@isolated("numba_cuda", "cupy")
def test_free_covers_work_on_a_stream_that_numba_never_saw():
    cuda = installed_cuda(limit=LIMIT)
    import cupy

    array = cuda.device_array(SIZE, "u1")
    first, second = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    write_late(first, address(array))
    del array
    array = cuda.device_array(SIZE, "u1")
    expect_write_survives(second, address(array))


@isolated("numba_cuda", "cupy")
def test_block_from_a_held_stream_is_ready_for_any_stream():
    cuda = installed_cuda(limit=LIMIT)
    import cupy

    first, second = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    with first:
        earlier = cupy.empty(SIZE, "u1")
    write_late(first, earlier.data.ptr)
    del earlier
    array = cuda.device_array(SIZE, "u1")
    expect_write_survives(second, address(array))


@isolated("numba_cuda", "cupy")
def test_pending_frees_are_taken_back_for_another_framework():
    cuda = installed_cuda(limit=LIMIT)
    import cupy

    cuda.device_array(14 * MIB, "u1")
    assert live_bytes() == 14 * MIB, "the block was expected to wait"
    assert cupy.empty(56 * MIB, "u1").data.ptr


READ_SHARED = """
import pickle, sys
with pickle.loads(bytes.fromhex(sys.argv[1])) as array:
    print(sorted(set(array.copy_to_host().tolist())))
"""


@isolated("numba_cuda")
def test_third_block_is_shared_with_a_child_over_chunks():
    import numpy

    cuda = installed_cuda(backend="chunks")
    arrays = [cuda.to_device(numpy.full(MIB, value, "u1")) for value in (1, 2, 3, 4)]
    cuda.synchronize()
    handle = pickle.dumps(arrays[2].get_ipc_handle()).hex()
    assert output(python("-c", READ_SHARED, handle)) == "[3]\n"


@isolated("numba_cuda")
def test_sharing_mapped_pages_names_the_option():
    array = installed_cuda(backend="virtual_memory").device_array(MIB, "u1")
    with pytest.raises(RuntimeError, match="backend:chunks"):
        array.get_ipc_handle()


@isolated("numba_cuda", "cupy")
def test_too_late_for_numba_changes_nothing():
    import os

    import cupy
    from numba import cuda

    cuda.device_array(1)
    allocator = cupy.cuda.get_allocator()
    with pytest.raises(RuntimeError, match=r"too late.*millpond run"):
        millpond.install(limit="1GiB")
    assert cupy.cuda.get_allocator() == allocator
    assert "MILLPOND_CONF" not in os.environ


@isolated("numba_cuda")
def test_close_ends_cleanly_and_later_allocations_are_refused():
    cuda = installed_cuda()
    array = cuda.device_array(MIB, "u1")
    cuda.close()
    del array
    with pytest.raises(RuntimeError, match=r"cuda\.close"):
        cuda.device_array(MIB, "u1")
