"""Where the package keeps the C++ library, for builds against it."""

from pathlib import Path

from millpond import _core

# In an editable installation the Python sources are elsewhere.
_ROOT = Path(_core.__file__).parent


def get_include() -> str:
    """The folder for `-I`, in which `<millpond/millpond.hpp>` is."""
    return str(_ROOT / "include")


def get_library_dir() -> str:
    """The folder for `-L` and the run path, in which `-lmillpond` is."""
    return str(_ROOT / "lib")


def get_cmake_dir() -> str:
    """The value for `millpond_DIR`, with which `find_package(millpond)` works."""
    return str(_ROOT / "lib" / "cmake" / "millpond")
