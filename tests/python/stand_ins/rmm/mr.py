"""The little of RMM that millpond touches."""

from collections import namedtuple

import rmm  # noqa: F401 (a circular import, as in the real one)

CallbackMemoryResource = namedtuple("CallbackMemoryResource", "allocate deallocate")
resources = {}
set_per_device_resource = resources.__setitem__
