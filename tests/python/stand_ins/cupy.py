"""The little of CuPy that millpond touches."""

from types import SimpleNamespace


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total):
        super().__init__(f"{size} {total}")


state = SimpleNamespace(device=0, stream=0, allocator=None, pinned_allocator=None)
cuda = SimpleNamespace(
    runtime=SimpleNamespace(is_hip=False, getDevice=lambda: state.device),
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    get_current_stream=lambda device=-1: state.stream,
    UnownedMemory=lambda pointer, size, owner, device: owner,
    MemoryPointer=lambda memory, offset: memory,
    PinnedMemoryPointer=lambda memory, offset: memory,
    set_allocator=lambda allocator: setattr(state, "allocator", allocator),
    set_pinned_memory_allocator=lambda allocator: setattr(state, "pinned_allocator", allocator),
)


def get_default_memory_pool():
    return SimpleNamespace(free_bytes=lambda: 0)
