"""Calls the library in plug_in/, whose arguments and results are all one word wide."""

import ctypes
from contextlib import contextmanager


class NativeLibrary:
    def __init__(self, path):
        self.path = str(path)
        self._library = ctypes.CDLL(self.path)

    def __getattr__(self, name):
        function = getattr(self._library, name)
        function.restype = ctypes.c_size_t
        return lambda *words: function(
            *(word if isinstance(word, bytes) else ctypes.c_size_t(word) for word in words)
        )

    @contextmanager
    def gate(self, handle):
        """Holds back the work that is queued on the stream meanwhile."""
        gate = self.close_gate(handle)
        try:
            yield
        finally:
            self.open_gate(gate)
