"""Tests in processes of their own, since an installation can't be undone."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

MIB = 1 << 20
HERE = Path(__file__).parent


def python(*words, cwd=None, path=(), **variables):
    """Runs the interpreter. A variable of None is unset."""
    folders = [*map(str, path), str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "MILLPOND_CONF": None, "PYTHONPATH": os.pathsep.join(folders)}
    environment.update(variables)
    return subprocess.run(
        [sys.executable, *map(str, words)],
        cwd=cwd,
        env={name: str(value) for name, value in environment.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=240,
    )


def output(result):
    assert result.returncode == 0, f"code {result.returncode}\n{result.stdout}{result.stderr}"
    return result.stdout


def need(program):
    """Skips the test where the program is not on the path."""
    import pytest

    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    return program


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def isolated(*needs, path=(), **variables):
    """Runs the test's body in a new process, and skips it where a needed package is missing.

    The test's parameters must be literals.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(**parameters):
            import pytest

            for name in needs:
                if importlib.util.find_spec(name) is None:
                    pytest.skip(f"{name} is not installed")
            module = f"runpy.run_path({body.__code__.co_filename!r})"
            call = f"import runpy; {module}[{body.__name__!r}].__wrapped__(**{parameters!r})"
            folders = [*path, Path(body.__code__.co_filename).parent]
            result = python("-X", "faulthandler", "-c", call, path=folders, **variables)
            output(result)
            # A fault in a free or a finaliser is only printed.
            assert "Traceback" not in result.stderr, result.stderr
            assert "millpond: " not in result.stderr.replace("millpond: compiling", ""), (
                result.stderr
            )

        return test

    return decorate
