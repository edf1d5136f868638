"""What sharing tensors on mapped pages needs of PyTorch's Python side."""
# ruff: noqa: ANN401 (the framework is optional, so its types can't be named)

import operator
from collections.abc import Callable
from importlib import import_module
from typing import Any, SupportsIndex

_PREFIX = b"millpond-"
# The block is a graph's or a MemPool's segment, within which PyTorch reuses what is freed.
_SEGMENT = b" segment"
# PyTorch passes over a counter that it can't open, as that of a sender which has ended.
_NO_COUNTER = b"/millpond-no-counter"
_NOT_ON_MILLPOND = (
    "this CUDA tensor comes from a process on millpond, and this process is not on it. Start the "
    "job with `millpond run`, or call millpond.install() here before the tensor arrives. To share "
    "with a process that has no millpond, start the sender with MILLPOND_CONF=backend:chunks"
)


class _Call:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _Handle(bytes):
    """Is unpickled as plain bytes, or as an error that names the cause.

    PyTorch's own would blame a later version of itself. The check is made of PyTorch's and Python's
    functions, since the receiver may lack millpond, or allow no others in a pickle.
    """

    __slots__ = ()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        torch = import_module("torch")
        is_on_millpond = _Call(operator.eq, _Call(torch.cuda.get_allocator_backend), "millpond")
        check = _Call(torch._assert, is_on_millpond, _NOT_ON_MILLPOND)
        return operator.getitem, ((bytes(self), check), 0)

    def __deepcopy__(self, memo: object) -> "_Handle":
        return self

    def __copy__(self) -> "_Handle":
        return self


def adopt() -> None:
    torch = import_module("torch")
    storage = torch.UntypedStorage
    share, receive = storage._share_cuda_, storage._new_shared_cuda

    def share_cuda(self: Any, *arguments: object) -> tuple[Any, ...]:
        device, handle, *rest = share(self, *arguments)
        is_ours = handle is not None and handle.startswith(_PREFIX)
        return device, _Handle(handle) if is_ours else handle, *rest

    # The sender keeps a tensor until its receiver has counted it off, which one that is killed
    # never does. An import keeps the block by itself and ends with its process, so a tensor that is
    # a whole block is counted off at once: as soon as the sender's event has passed, which the
    # sender may then destroy.
    def new_shared_cuda(*arguments: Any) -> Any:
        device, handle, size, offset, counter, slot, event, has_event = arguments
        if not handle.startswith(_PREFIX) or handle.endswith(_SEGMENT):
            return receive(*arguments)
        try:
            # Waits for the sender's work alone, and not for what this process has queued.
            if has_event:
                torch.cuda.Event.from_ipc_handle(torch.device("cuda", device), event).synchronize()
            return receive(device, handle, size, offset, _NO_COUNTER, 0, b"", False)
        finally:
            storage._release_ipc_counter_cuda(counter, slot)

    storage._share_cuda_ = share_cuda
    storage._new_shared_cuda = staticmethod(new_shared_cuda)
