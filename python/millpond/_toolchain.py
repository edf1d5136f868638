"""Finds a C++ compiler, CUDA's headers and shared libraries, and builds a library with them."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_SYSTEM_INCLUDE = Path("/usr/include")
_MOST_MESSAGE_CHARACTERS = 4000


def find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    cause = f"CXX names {chosen[0]!r}, which is no program" if chosen else "none is on the PATH"
    raise RuntimeError(
        f"millpond needs a C++20 compiler to build its allocator for PyTorch, but {cause}. Install "
        "g++, set CXX, or run `millpond build-torch` where there is one and point "
        "MILLPOND_CACHE_DIR at a copy of that cache"
    )


def _include_candidates(major: int, packages: Path) -> list[Path]:
    toolkits = [Path(root) for name in ("CUDA_HOME", "CUDA_PATH") if (root := os.getenv(name))]
    if nvcc := shutil.which("nvcc"):
        toolkits.append(Path(nvcc).resolve().parents[1])
    toolkits += [Path("/usr/local/cuda"), *Path(sys.prefix).glob("targets/*-linux"), Path("/usr")]
    sites = [packages, *(Path(entry) for entry in sys.path if entry)]
    wheels = [f"nvidia/cu{major}", "nvidia/cuda_runtime", "nvidia/cuda_nvcc"]
    roots = [site / wheel for site in sites for wheel in wheels] + toolkits
    roots += [site / "triton/backends/nvidia" for site in sites]
    return [root.absolute() / "include" for root in roots]


def _cuda_major(folder: Path) -> int | None:
    try:
        header = (folder / "cuda_runtime_api.h").read_text(errors="replace")
    except OSError:
        return None
    version = re.search(r"#define\s+CUDART_VERSION\s+(\d+)", header)
    return int(version[1]) // 1000 if version else None


def find_cuda_includes(major: int, packages: Path) -> list[Path]:
    """Folders with the headers of that CUDA release. `packages` is searched before `sys.path`."""
    candidates = _include_candidates(major, packages)
    runtimes = [folder for folder in candidates if _cuda_major(folder) == major]
    # NVIDIA's runtime package lacks crt/, whose few macros serve any release.
    bases = [
        each for each in runtimes + candidates if os.access(each / "crt/host_config.h", os.R_OK)
    ]
    if runtimes and bases:
        return [bases[0]] if bases[0] in runtimes else [runtimes[0], bases[0]]
    missing = "crt/host_config.h" if runtimes else "cuda_runtime_api.h"
    remedy = (
        "nvidia-cuda-runtime-cu12 nvidia-cuda-nvcc-cu12"
        if major == 12
        else f"'nvidia-cuda-runtime=={major}.*' 'nvidia-cuda-crt=={major}.*'"
    )
    raise RuntimeError(
        f"millpond needs the headers of CUDA {major} to build its allocator for PyTorch, but found "
        f"no {missing}. Set CUDA_HOME to such a toolkit, or run: pip install {remedy}"
    )


def loaded_libraries(name: str) -> list[Path]:
    """The files in this process whose names begin with `name`."""
    lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    paths = dict.fromkeys(Path(line.split(maxsplit=5)[-1]) for line in lines if name in line)
    return [path for path in paths if path.name.startswith(name) and path.is_file()]


def find_library(name: str, folder: Path) -> Path:
    """The copy that this process has loaded, or else the one in `folder`."""
    for path in loaded_libraries(name) + sorted(folder.glob(f"{name}*")):
        return path
    raise RuntimeError(f"{name} is missing from {folder}")


def build_library(
    compiler: list[str],
    flags: list[str],
    includes: list[Path],
    sources: list[Path],
    libraries: list[Path],
    output: Path,
) -> None:
    """Compiles the sources side by side. The objects are left beside `output`."""
    # Naming the system's folder would break the standard library's #include_next.
    search = [f"-isystem{folder}" for folder in includes if folder != _SYSTEM_INCLUDE]

    def compile_one(source: Path) -> Path:
        target = output.with_name(f"{source.stem}.o")
        _call([*compiler, *flags, *search, "-c", str(source), "-o", str(target)])
        return target

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as workers:
        objects = list(workers.map(compile_one, sources))
    _call([*compiler, "-shared", "-o", *map(str, [output, *objects, *libraries])])


def _call(command: list[str]) -> None:
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise RuntimeError(f"the compiler can't be started: {error}") from None
    if result.returncode != 0:
        raise RuntimeError(
            "millpond's allocator for PyTorch failed to compile; it needs a C++20 compiler, which "
            f"CXX can name. This ended with code {result.returncode}:\n{shlex.join(command)}\n"
            f"{(result.stdout + result.stderr)[:_MOST_MESSAGE_CHARACTERS]}"
        )
