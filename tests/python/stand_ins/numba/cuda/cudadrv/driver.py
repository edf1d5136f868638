"""The little of Numba that millpond touches."""

import weakref
from types import SimpleNamespace

driver = SimpleNamespace(devices={})


class CudaAPIError(Exception):
    pass


class GetIpcHandleMixin:
    def get_ipc_handle(self, memory):
        raise CudaAPIError


class HostOnlyCUDAMemoryManager:
    def __init__(self, context):
        self.context = context
        self.deallocations = SimpleNamespace(is_disabled=False)


class MemoryPointer:
    def __init__(self, context, pointer, size, finalizer):
        weakref.finalize(self, finalizer)


class Context:
    manager_type = HostOnlyCUDAMemoryManager
    capturing = False
    waits = 0

    def __init__(self):
        self.device = driver.devices[0] = SimpleNamespace(id=0, primary_context=self)
        self.memory_manager = self.manager_type(context=self)
        self.push = self.pop = lambda: None

    def synchronize(self):
        if self.capturing:
            raise CudaAPIError
        self.waits += 1
