"""What the frameworks' allocators share."""

import contextlib
import functools
import gc
import itertools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import millpond
from millpond import _core

_Result = TypeVar("_Result")


class UnsuitableBuildError(RuntimeError):
    """This build of a framework allocates no CUDA memory."""


# By framework: gives back the memory that the framework has finished with but still holds.
releasers: dict[str, Callable[[], None]] = {}

# The devices on which a framework has allocated.
used_devices: set[int] = set()


def most_devices() -> int:
    """No fewer than the devices that the process can see, and 0 where there is no GPU.

    It leaves the driver alone where it can, so that the program may still fork, or set
    CUDA_VISIBLE_DEVICES.
    """
    nodes = sum(name.startswith("nvidia") and name[6:].isdigit() for name in os.listdir("/dev"))  # noqa: PTH208
    if nodes == 0 or os.environ.get("MILLPOND_DRIVER") == "simulated":
        return millpond.device_count()
    return max(nodes, os.environ.get("CUDA_VISIBLE_DEVICES", "").count(",") + 1)


def begin_using(device: int) -> None:
    """Opens the pools of the devices in use to each other.

    The frameworks enable peer access with a call that doesn't cover mapped pages.
    """
    for owner, peer in itertools.permutations({*used_devices, device}, 2):
        with contextlib.suppress(ValueError):  # The two can't be peers.
            millpond.default_pool(owner).enable_peer_access(peer)
    used_devices.add(device)


@functools.cache
def _out_of_memory_type(framework_type: type) -> type[Exception]:
    """An exception that is both millpond's and the framework's."""

    class OutOfMemoryError(millpond.OutOfMemoryError, framework_type):  # type: ignore[misc]
        __module__ = "millpond"
        __qualname__ = "OutOfMemoryError"
        __str__ = BaseException.__str__

        def __reduce__(self) -> tuple[Any, ...]:
            return _make_error, (framework_type, self.args, vars(self))

    return OutOfMemoryError


def _make_error(framework_type: type, args: tuple[Any, ...], fields: dict[str, Any]) -> Exception:
    # The two bases' constructors disagree, so neither runs.
    kind = _out_of_memory_type(framework_type)
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(fields)
    return error


def retry(
    allocate: Callable[[], _Result],
    stream: object,
    error_type: type[Exception] | None = None,
    **fields: object,
) -> _Result:
    """Tries a request on `stream` again, once garbage and the frameworks' idle memory are gone.

    A second failure is also an `error_type`, with that type's `fields`.
    """
    gc.collect()
    # They wait for the device, which would ruin the capture.
    if not _core._is_capturing(stream):
        for release in list(releasers.values()):
            release()
    try:
        return allocate()
    except millpond.OutOfMemoryError as error:
        if error_type is None:
            raise
        raise _make_error(error_type, error.args, vars(error) | fields) from None
