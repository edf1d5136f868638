"""Defaults that hold for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from millpond import _core

_Resource = TypeVar("_Resource", bound=_core.Resource)


@contextmanager
def scoped_default_pool(pool: _core.DevicePool) -> Iterator[_core.DevicePool]:
    """Overrides the default pool of the pool's device, for all threads."""
    with _core._override_pool(pool):
        yield pool


@contextmanager
def scoped_default_resource(resource: _Resource, device: object = None) -> Iterator[_Resource]:
    """Overrides the default resource, for all threads. Overrides may end in any order."""
    with _core._override_resource(resource, device):
        yield resource
