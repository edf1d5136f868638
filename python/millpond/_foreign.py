"""Reads other libraries' streams, devices and dtypes for the bindings, and imports none of them."""

import contextlib
import operator
import sys
from typing import SupportsIndex

_KINDS = {"bhilqn": "int", "BHILQNc": "uint", "efd": "float"}


def stream_handle(stream: object) -> object:
    """The handle of a stream that has no `__cuda_stream__` method."""
    protocol = getattr(stream, "__cuda_stream__", None)
    if isinstance(protocol, tuple):
        return protocol[1]
    for name in ("cuda_stream", "ptr", "handle"):
        if (handle := getattr(stream, name, None)) is not None:
            # Numba's is a ctypes pointer, whose null is None, or a CUstream.
            return int(getattr(handle, "value", handle) or 0)
    if _is_integer(stream):
        return stream
    raise TypeError(
        f"a stream is None, an int or a framework's stream object, not {type(stream).__name__}"
    )


def _is_integer(value: object) -> bool:
    return hasattr(value, "__index__")


def _owns(stream: object, handle: int) -> bool:
    """False for what is known to refer to a stream of someone else's."""
    return not (
        _is_integer(stream)
        or type(stream).__name__ == "ExternalStream"
        # Numba has a flag, and PyTorch numbers an external stream by its handle.
        or getattr(stream, "external", False) is True
        or getattr(stream, "stream_id", None) == handle
    )


def _current_streams(device: int) -> list[tuple[object, object]]:
    """This thread's streams in the frameworks that are in use, each after its handle."""
    streams = []
    # A framework may be half imported, or have no GPU where millpond has the simulator.
    if (torch := sys.modules.get("torch")) is not None:
        with contextlib.suppress(AttributeError, RuntimeError):
            if torch.cuda.is_initialized():
                stream = torch.cuda.current_stream(device)
                streams.append((stream.cuda_stream, stream))
    if (cupy := sys.modules.get("cupy")) is not None:
        with contextlib.suppress(AttributeError, RuntimeError, IndexError):
            stream = cupy.cuda.get_current_stream(device)
            streams.append((stream.ptr, stream))
    return streams


def stream_owner(stream: object, handle: int, device: int) -> object:
    """An object that keeps the stream alive, or None if there is none to be found."""
    if _owns(stream, handle):
        return stream
    current = _current_streams(device)
    return next((each for own, each in current if own == handle and _owns(each, handle)), None)


def is_current(stream: object, handle: int, device: int) -> bool:
    """Whether a framework has this wrapper's stream in use, so that its handle is alive."""
    return not _is_integer(stream) and any(own == handle for own, _ in _current_streams(device))


def likely_streams(device: int) -> list[object]:
    """The streams on which a consumer that names none will probably work."""
    return [None, *(stream for _, stream in _current_streams(device))]


def device_ordinal(device: object) -> int | None:
    """The ordinal of a framework's device. PyTorch's may have none, and then means the current."""
    if getattr(device, "type", None) == "cuda":
        index: int | None = getattr(device, "index", None)
        return index
    if getattr(device, "platform", None) != "cpu":
        for name in ("local_hardware_id", "device_id", "id"):
            if isinstance(ordinal := getattr(device, name, None), SupportsIndex):
                return operator.index(ordinal)
    raise TypeError(f"a device is None, an int or a framework's CUDA device, not {device!r}")


def dtype_name(dtype: object) -> str:
    """The name of a dtype or scalar type of NumPy's, PyTorch's or JAX's."""
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


def host_layout(data: bytes) -> tuple[tuple[int, ...], str, memoryview | bytes]:
    """The shape and dtype of anything with the buffer protocol, and its bytes in C order."""
    view = memoryview(data)
    code = view.format.lstrip("@=<")
    kind = next((name for codes, name in _KINDS.items() if code in tuple(codes)), None)
    if code in ("Zf", "Zd"):
        kind = "complex"
    if kind is None and code != "?":
        raise ValueError(f"a Buffer has no dtype for elements of the format {view.format!r}")
    dtype = "bool" if kind is None else f"{kind}{view.itemsize * 8}"
    return view.shape or (), dtype, view if view.c_contiguous else view.tobytes()
