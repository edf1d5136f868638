"""The tests run against the installed package: on a GPU where there is one, or else simulated."""

import gc
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import millpond
import pytest
from native_library import NativeLibrary

GPU_TESTS = Path(__file__).parent / "gpu"


def has_gpu():
    """Asked in another process, since the driver can be chosen only once."""
    if os.environ.get("MILLPOND_DRIVER") == "simulated":
        return False
    ask = "import millpond; raise SystemExit(millpond.device_count() == 0)"
    return subprocess.run([sys.executable, "-c", ask], check=False).returncode == 0


HAS_GPU = has_gpu()
if not HAS_GPU:
    os.environ["MILLPOND_DRIVER"] = "simulated"
# JAX would take three quarters of the device.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, as all of tests/python/gpu does")
    config.addinivalue_line("markers", "simulated: needs the simulator in the tests' own process")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if GPU_TESTS in item.path.parents:
            item.add_marker("gpu")
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("simulated") and HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs MILLPOND_DRIVER=simulated"))


@pytest.fixture
def run_python(tmp_path):
    """Runs a script in a fresh interpreter, which must exit with 0. Keywords are its variables."""

    def run(source, *arguments, timeout=120, **variables):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        result = subprocess.run(
            [sys.executable, script, *arguments],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    return run


@pytest.fixture
def reports():
    """What the error handler is told during the test."""
    heard = []
    before = millpond.set_error_handler(heard.append)
    yield heard
    millpond.set_error_handler(before)


@pytest.fixture
def pool(reports):
    """A pool of the test's own, which must end with no live block and no fault."""
    made = millpond.DevicePool()
    yield made
    if made.usage().live_blocks:
        gc.collect()
    assert made.usage().live_blocks == 0
    assert reports == []


@pytest.fixture(scope="session")
def native_library(tmp_path_factory):
    if HAS_GPU or not shutil.which("cmake"):
        pytest.skip("needs CMake and MILLPOND_DRIVER=simulated")
    build = tmp_path_factory.mktemp("plug_in")
    source = Path(__file__).parent / "plug_in"
    generator = ["-GNinja"] if shutil.which("ninja") else []
    found_at = f"-Dmillpond_DIR={millpond.get_cmake_dir()}"
    subprocess.run(["cmake", "-S", source, "-B", build, found_at, *generator], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    return NativeLibrary(build / "libplug_in.so")


@pytest.fixture
def native(native_library):
    """A C++ library in this process, with the simulator's checker, which must find nothing."""
    native_library.reset()
    yield native_library
    violations = native_library.violation_count()
    native_library.reset()
    assert violations == 0, "the simulator saw a race or a dead handle"
