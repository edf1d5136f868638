"""Each command of the manual is run, or else gets the strongest check that is cheap.

test_newcomer.py runs those that take minutes.
"""

import functools
import gzip
import importlib.util
import re
import shlex
import socket
import sys

import pytest
from cmake_project import write_project
from commands import cases, commands, words_of
from pages import ROOT
from programs import need, write

TRACE = "Thread,Time,Action,Pointer,Size,Stream\n1,00:00:00.0,allocate,0x100,1024,0\n"
TRAIN = "import millpond\nmillpond.Buffer(1024)\nopen('trained', 'a').write('x')\n"
# Starts the ranks as torchrun does, for the machine that has no PyTorch.
TORCHRUN = """#!/bin/bash -e
[[ $1 == --nproc-per-node ]]
for ((rank = 0; rank < $2; ++rank)); do RANK=$rank python "${@:3}"; done
"""
RUN_PYTHON = r"run(?!.* torchrun |.* \./program)"

KINDS = []


def checks(pattern):
    """Gives a test the commands that start so, and counts those as checked."""
    KINDS.append(pattern)
    return pytest.mark.parametrize("command", cases(pattern))


def need_torch():
    if importlib.util.find_spec("torch") is None:
        pytest.skip("torch is not installed")


def add_program(path, text):
    write(path.parent, {path.name: text})
    path.chmod(0o755)


@functools.cache
def text_of(*patterns):
    return "".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))


@pytest.fixture
def run_job(shell, snapshot, tmp_path):
    """Runs a command among the files that the manual takes as given, and checks what it leaves."""

    def run(command):
        (tmp_path / "examples").symlink_to(ROOT / "examples")
        (tmp_path / "job.csv.gz").write_bytes(gzip.compress(TRACE.encode()))
        test = "def test_training():\n    exec(open('train.py').read())\n"
        write(tmp_path, {"train.py": TRAIN, "trace.csv": TRACE, "tests/test_train.py": test})
        if "job.csv" in command.split() and "--record" not in command:
            shell("millpond run --record job.csv --sites python train.py")
        result = shell(command)

        ranks = int((re.findall(r"--nproc-per-node (\d+)", command) or [1])[0])
        is_a_job = " -- " in command or "MILLPOND_RUN=" in command
        if re.search(r"train\.py|pytest", command):
            assert (tmp_path / "trained").read_text() == "x" * ranks
        for name in re.findall(r"(?:--record '?|record:)([^\s,']+)", command):
            pattern = name.replace(".csv", ".rank{rank}.csv") if is_a_job else name
            for rank in range(ranks):
                assert "allocate" in (tmp_path / pattern.format(rank=rank)).read_text()
        for name in re.findall(r"-o (\S+)", command):
            assert (tmp_path / name).read_text().startswith("<!DOCTYPE html>")
        assert not re.search("^millpond: (?!compiling)", result.stderr, re.M), result.stderr

    return run


@pytest.fixture
def program(statistics_example, tmp_path):
    for name in "program", "my_program":
        (tmp_path / name).symlink_to(statistics_example)


def test_every_command_has_a_check():
    checked = {case.id for pattern in KINDS for case in cases(pattern)}
    assert [command for place, command in commands() if place not in checked] == []


def test_every_variable_is_one_that_something_reads():
    readers = text_of("src/*/*.cpp", "python/millpond/*.py", "scripts/*.py", "tests/**/*.?pp")
    names = {name for _, text in commands() for name in re.findall(r"\b(MILLPOND_\w+)=", text)}
    assert [name for name in names if f'"{name}"' not in readers] == []


@checks(rf"millpond ({RUN_PYTHON}|replay|report|fit|info)\b|python train\.py$")
def test_our_command_runs_on_the_simulator(command, run_job):
    run_job(command)


@pytest.mark.gpu
@checks(rf"millpond ({RUN_PYTHON}|replay(?!.*--simulate))\b")
def test_our_command_runs_on_a_gpu(command, run_job):
    run_job(command)


@checks(r"(millpond run .*)?\./(my_)?program$")
def test_program_runs_under_its_variables(command, run_job, program):
    run_job(command)


@pytest.mark.gpu
@checks(r"compute-sanitizer \./program$")
def test_program_runs_under_compute_sanitizer(command, run_job, program):
    need("compute-sanitizer")
    run_job(command.replace("./program", "--error-exitcode 1 ./program"))


@checks("(millpond run .*)?torchrun ")
def test_ranks_run_under_a_stand_in_for_torchrun(command, run_job, tmp_path):
    add_program(tmp_path / "bin/torchrun", TORCHRUN)
    run_job(re.sub(r"(--nproc-per-node) \d+", r"\1 2", command))


@pytest.mark.gpu
@checks("(millpond run .*)?torchrun ")
def test_ranks_run_under_torchrun(command, run_job):
    need_torch()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = f"--master-addr=127.0.0.1 --master-port={probe.getsockname()[1]}"
    run_job(command.replace("torchrun", f"python -m torch.distributed.run {meeting}"))


@pytest.mark.gpu
@checks("millpond build-torch")
def test_allocator_is_built_ahead(command, shell, tmp_path):
    need_torch()
    printed = shell(command.replace("=/opt", '="$PWD"/opt')).stdout.strip()
    assert printed in map(str, (tmp_path / "opt").rglob("*.so"))


@checks("cmake -B build ")
def test_cmake_finds_the_package(command, shell, tmp_path):
    need("cmake")
    write_project(tmp_path)
    assert "Generating done" in shell(command).stdout


def assert_benchmark_takes(arguments, shell, tmp_path, module="run"):
    write(tmp_path, {f"{name}/a.csv": TRACE for name in arguments if name.isupper()})
    parse = f"import sys; sys.path[0] = sys.argv.pop(1); import {module} as m; m.parse_arguments()"
    assert shell('python -Bc "$@"', parse, ROOT / "bench", *arguments).stderr == ""


@checks("python3 bench/run.py ")
def test_benchmark_takes_the_flags(command, shell, tmp_path):
    assert_benchmark_takes(words_of(command)[2:], shell, tmp_path)


@checks("python3 bench/frameworks/run.py ")
def test_benchmark_of_the_frameworks_takes_the_flags(command, shell, tmp_path):
    assert_benchmark_takes(words_of(command)[2:], shell, tmp_path, "frameworks.command")


@checks("python3 bench/residency/run.py")
def test_benchmark_of_sleep_and_overflow_takes_the_flags(command, shell, tmp_path):
    assert_benchmark_takes(words_of(command)[2:], shell, tmp_path, "residency.command")


@checks("python3 bench/startup.py")
def test_benchmark_of_start_up_takes_the_flags(command, shell, tmp_path):
    assert_benchmark_takes(words_of(command)[2:], shell, tmp_path, "startup")


@checks(r"make\b")
def test_make_knows_the_target_and_the_variables(command, shell, tmp_path):
    need("make")
    words = words_of(command)[1:]
    assert "cmake" in shell('make --dry-run --no-builtin-rules -C "$@"', ROOT, *words).stdout
    variables = dict(word.split("=", 1) for word in words if "=" in word)
    assert variables.keys() <= set(re.findall(r"^(\w+) \?=", text_of("Makefile"), re.M))
    lists = text_of("CMakeLists.txt", "tests/*/CMakeLists.txt")
    for option in re.findall(r"-D(MILLPOND_\w+)", variables.get("CMAKE_ARGS", "")):
        assert f"({option} " in lists
    for label in re.findall(r"-L (\w+)", variables.get("CTEST_ARGS", "")):
        assert f"LABELS {label}" in lists
    if "BENCH_ARGS" in variables:
        assert_benchmark_takes(shlex.split(variables["BENCH_ARGS"]), shell, tmp_path)


@checks(r"pip (install|wheel) ")
def test_pip_takes_the_flags(command, shell):
    # pip refuses an unknown flag before it comes to this one.
    assert "Usage:" in shell(f"{shlex.quote(sys.executable)} -m {command} --help").stdout


@checks("build/bin/")
def test_test_program_and_its_suite_exist(command):
    name = words_of(command)[0].removeprefix("build/bin/")
    assert re.search(rf"millpond_add_test\({name}\s", text_of("tests/*/CMakeLists.txt"))
    for suite in re.findall(r"--gtest_filter='?(\w+)\.", command):
        assert re.search(rf"TEST\w*\({suite},", text_of("tests/*/*.cpp"))


@checks(r"clang\+\+ |\./fuzz ")
def test_clang_takes_the_fuzzers_flags_and_files(command, shell):
    need("clang++")
    (compilation,) = (text for _, text in commands() if text.startswith("clang++"))
    assert command == compilation or f"-o {words_of(command)[0][2:]}" in compilation
    plan = shell(f'cd "$1"; {compilation} -###', ROOT).stderr
    assert "error:" not in plan and "fuzz_target.cpp" in plan
