"""`millpond run` against plain `python`, and the rest of the Python command."""

import json
import zipfile

import millpond
import pytest
from programs import HERE, output, python, write

RUN = ("-m", "millpond", "run")

DESCRIBE = """
import atexit, pickle, sys
class Thing: pass
print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name)
print(sorted(globals()), type(__loader__).__name__, {"torch", "cupy", "rmm"} & set(sys.modules))
atexit.register(lambda: print(pickle.loads(pickle.dumps(Thing())).__class__))
sys.exit(7)
"""


def expect_same_as_python(folder, *words):
    plain, ours = (python(*start, *words, cwd=folder) for start in [(), RUN])
    assert (ours.stdout, ours.stderr) == (plain.stdout, plain.stderr)
    assert ours.returncode == plain.returncode
    return ours


@pytest.mark.parametrize(
    "target", ["link.py", "./jobs/../jobs/job.py", "-m jobs.job", "-mjobs", "jobs", "jobs.zip"]
)
def test_program_sees_what_python_would_give_it(tmp_path, target):
    write(tmp_path, {"jobs/job.py": DESCRIBE, "jobs/__main__.py": DESCRIBE})
    (tmp_path / "link.py").symlink_to("jobs/job.py")
    with zipfile.ZipFile(tmp_path / "jobs.zip", "w") as archive:
        archive.writestr("__main__.py", DESCRIBE)
    result = expect_same_as_python(tmp_path, *target.split(), "--limit", "x", "--", "-m", "--help")
    assert result.returncode == 7, result.stderr


@pytest.mark.parametrize(
    ("source", "target", "code"),
    [
        ("def f(): raise ValueError('a') from KeyError()\nf()", "job.py", 1),
        ("1 / 0", "-mjob", 1),
        ("x = (", "job.py", 1),
        ("raise KeyboardInterrupt", "job.py", -2),
        ("", "-mmissing", 1),
    ],
)
def test_failure_looks_as_it_does_under_python(tmp_path, source, target, code):
    write(tmp_path, {"job.py": source + "\n"})
    assert expect_same_as_python(tmp_path, target).returncode == code


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--limit lots job.py", "limit: "),
        ("--limit=101% job.py", "limit: "),
        ("--limt 1GiB job.py", "--limt"),
        ("--limit 1GiB", "a script or -m MODULE"),
        ("-m", "a script or -m MODULE"),
        ("gone\x1b.py", "can't open 'gone\\x1b.py': No such file"),
    ],
)
def test_bad_command_line_fails_before_the_script_runs(tmp_path, words, message):
    write(tmp_path, {"job.py": "print('ran')"})
    result = python(*RUN, *words.split(), cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_rank_from_the_launcher_reaches_the_script(tmp_path):
    write(tmp_path, {"job.py": "import sys; print(sys.argv)"})
    result = python("-m", "millpond", "--local-rank=3", "run", "job.py", "a", cwd=tmp_path)
    assert output(result) == "['job.py', '--local-rank=3', 'a']\n"


SPAWNS = """
import multiprocessing, sys
import cupy
installed_at_import = cupy.state.allocator is not None

def descend(methods):
    print(installed_at_import, sys.modules["millpond"].default_pool(0).limit, flush=True)
    if methods:
        child = multiprocessing.get_context(methods[0]).Process(target=descend, args=[methods[1:]])
        child.start()
        child.join()

if __name__ == "__main__":
    descend(["spawn", "forkserver"])
"""


def test_spawned_children_and_theirs_are_on_millpond(tmp_path):
    write(tmp_path, {"job.py": SPAWNS})
    words = (*RUN, "--limit", "1GB", tmp_path / "job.py")
    result = python(*words, path=[HERE / "stand_ins"], MILLPOND_DRIVER="simulated")
    assert output(result) == "True 1000000000\n" * 3, result.stderr


def test_other_subcommands_go_to_the_compiled_program():
    info = json.loads(output(python("-m", "millpond", "info", "--json")))
    assert info["version"] == millpond.__version__
