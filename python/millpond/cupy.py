"""CuPy on millpond."""
# ruff: noqa: ANN401 (the framework is optional, so its types can't be named)

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

import millpond
from millpond import _frameworks

__all__ = ["install"]

_CUDA_ERROR_MEMORY_ALLOCATION = 2


def install() -> None:
    """Imports CuPy, and gives it the default resource and the default pinned pool.

    It may be called at any time: older arrays stay where they are. A block is freed on the stream
    that was current when it was allocated. Raises `RuntimeError` for a ROCm build.
    """
    _prepare()()


def _prepare() -> Callable[[], None]:
    cuda = import_module("cupy").cuda
    if cuda.runtime.is_hip:
        raise _frameworks.UnsuitableBuildError("this CuPy is built for ROCm, not for CUDA")

    def commit() -> None:
        cuda.set_allocator(_device_allocator())
        cuda.set_pinned_memory_allocator(_pinned_allocator())

    return commit


@functools.cache
def _device_allocator() -> Callable[[int], Any]:
    cupy = import_module("cupy")
    cuda = cupy.cuda
    # Bound once, since `allocate` runs for every array.
    current_device, current_stream = cuda.runtime.getDevice, cuda.get_current_stream
    make_memory, make_pointer = cuda.UnownedMemory, cuda.MemoryPointer
    make_buffer = millpond.Buffer
    seen: set[int] = set()

    # CuPy's own pool keeps the blocks of arrays from before the installation.
    old_pool = cupy.get_default_memory_pool()

    def release_old_pool() -> None:
        if old_pool.free_bytes():
            old_pool.free_all_blocks()

    _frameworks.releasers["cupy"] = release_old_pool

    def allocate(size: int) -> Any:
        device = current_device()
        stream = current_stream(device)
        if device not in seen:
            _frameworks.begin_using(device)
            if old_pool.free_bytes() and not stream.is_capturing():
                old_pool.free_all_blocks()
            seen.add(device)
        try:
            buffer = make_buffer(size, stream=stream, device=device)
        except millpond.OutOfMemoryError:
            request = functools.partial(make_buffer, size, stream=stream, device=device)
            buffer = _frameworks.retry(request, stream, cuda.memory.OutOfMemoryError)
        return make_pointer(make_memory(buffer.pointer, size, buffer, device), 0)

    return allocate


class _PinnedMemory:
    """What CuPy's `PinnedMemoryPointer` needs of its memory."""

    __slots__ = ("_buffer", "ptr", "size")

    def __init__(self, buffer: "millpond.Buffer") -> None:
        self._buffer = buffer
        self.ptr = buffer.pointer
        self.size = buffer.size

    def __int__(self) -> int:
        return self.ptr


@functools.cache
def _pinned_allocator() -> Callable[[int], Any]:
    cuda = import_module("cupy").cuda

    def request(size: int) -> millpond.Buffer:
        pool = millpond.default_pinned_pool()
        return millpond.Buffer(size, stream=cuda.get_current_stream(), resource=pool)

    def allocate(size: int) -> Any:
        try:
            buffer = request(size)
        except millpond.OutOfMemoryError:
            # On this error CuPy copies from pageable memory instead.
            buffer = _frameworks.retry(
                functools.partial(request, size),
                cuda.get_current_stream(),
                cuda.runtime.CUDARuntimeError,
                status=_CUDA_ERROR_MEMORY_ALLOCATION,
            )
        return cuda.PinnedMemoryPointer(_PinnedMemory(buffer), 0)

    return allocate
