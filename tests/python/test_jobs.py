"""`millpond run -- COMMAND` and `MILLPOND_RUN`, with real processes on the simulator."""

import csv
import os
import pty
import shlex
import signal
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import millpond
import pytest
from programs import HERE, output, write

COMMAND = Path(sysconfig.get_path("scripts"), "millpond")
STAND_INS = HERE / "stand_ins"
ON_MILLPOND = """
import sys, cupy
is_on = cupy.state.allocator is not None
print(is_on and sys.modules["millpond"].default_pool(0).limit, flush=True)
"""
ALLOCATE = "import sys, cupy; cupy.state.allocator(int(sys.argv[1]) * 512)"

# With `pip install --target` there is neither the command nor a .pth file that Python reads.
pytestmark = pytest.mark.skipif(not COMMAND.exists(), reason="needs millpond in site-packages")


def environment(**variables):
    """`python` is this interpreter. A variable of None is unset."""
    launchers = ("MILLPOND_", "_MILLPOND_", "SLURM_", "OMPI_", "PMI", "RANK", "LOCAL_", "NODE_")
    made = {name: text for name, text in os.environ.items() if not name.startswith(launchers)}
    made["PATH"] = f"{COMMAND.parent}:{made['PATH']}"
    made |= {"MILLPOND_DRIVER": "simulated", "PYTHONPATH": STAND_INS, **variables}
    return {name: str(value) for name, value in made.items() if value is not None}


@pytest.fixture
def run(tmp_path):
    """Runs a command line in `tmp_path`, with no shell."""
    write(tmp_path, {"check.py": ON_MILLPOND, "allocate.py": ALLOCATE})

    def run(line, *words, **variables):
        return subprocess.run(
            [*shlex.split(line), *words],
            cwd=tmp_path,
            env=environment(**variables),
            capture_output=True,
            text=True,
            timeout=120,
        )

    return run


def quiet_output(result):
    assert result.stderr == ""
    return output(result)


def add_program(path, text):
    write(path.parent, {path.name: text})
    path.chmod(0o755)


def traces(folder):
    """By name, the size of each trace's first block, as `allocate.py` was given it."""
    rows = {
        each.name: csv.DictReader(each.read_text().splitlines()) for each in folder.glob("*.csv")
    }
    return {name: int(next(each)["Size"]) // 512 for name, each in rows.items()}


@pytest.fixture
def bare_python(tmp_path):
    """An interpreter of this version that has no packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    return tmp_path / "bare/bin/python"


@pytest.mark.parametrize(
    ("line", "variables"),
    [
        ("millpond run --limit 1GB -- python check.py", {}),
        ("python -m millpond run --limit=1GB -- sh -c 'env python check.py'", {}),
        ("millpond run --limit 1GB -- python parent.py", {}),
        ("millpond run --limit 1GB parent.py", {}),
        ("millpond run --limit 1GB -m parent", {}),
        ("millpond run --limit 1GB -- python check.py", {"MILLPOND_RUN": "0"}),
        ("millpond run --limit 1GB -- python check.py", {"MILLPOND_RUN": "limit:2GB"}),
        ("millpond run --limit 1GB -- python check.py", {"MILLPOND_CONF": "limit:2GB"}),
        ("millpond run -- python check.py", {"MILLPOND_RUN": "limit:1GB"}),
        ("millpond run --limit 2GB -- millpond run --limit 1GB -- python check.py", {}),
        ("millpond run --limit 1GB -- millpond run check.py", {}),
        ("python check.py", {"MILLPOND_RUN": "limit:1GB"}),
        ("python parent.py", {"MILLPOND_RUN": "limit:1GB"}),
        ("python check.py", {"MILLPOND_RUN": "1", "MILLPOND_CONF": "limit:1GB"}),
        ("python check.py", {"MILLPOND_RUN": "limit:2GB", "MILLPOND_CONF": "limit:1GB"}),
    ],
)
def test_python_is_on_millpond_under_the_innermost_limit(run, tmp_path, line, variables):
    parent = "import subprocess, sys; subprocess.run([sys.executable, 'check.py'], check=True)"
    write(tmp_path, {"parent.py": parent})
    assert quiet_output(run(line, **variables)) == "1000000000\n"


@pytest.mark.parametrize("start", ["python -I", "python -E", "env PYTHONPATH=elsewhere python"])
def test_python_is_reached_without_our_python_path(run, start):
    source = f"import sys; sys.path.insert(0, {str(STAND_INS)!r})\n{ON_MILLPOND}"
    assert quiet_output(run(f"millpond run --limit 1GB -- {start} -c", source)) == "1000000000\n"


@pytest.mark.parametrize("value", [None, "", "0"])
def test_variable_can_be_off(run, value):
    source = "import sys, cupy; print([name for name in sys.modules if 'millpond' in name])"
    assert "'_millpond_startup" not in quiet_output(run("python -c", source, MILLPOND_RUN=value))


def test_part_of_a_job_can_opt_out(run):
    assert quiet_output(run("millpond run -- env MILLPOND_RUN=0 python check.py")) == "False\n"


def test_worker_with_another_value_drops_its_parents_settings(run, tmp_path):
    parent = """
        import os, subprocess, sys, cupy
        for value in os.environ["MILLPOND_RUN"], "limit:1GB", "1":
            subprocess.run([sys.executable, "check.py"], env=os.environ | {"MILLPOND_RUN": value})
    """
    write(tmp_path, {"parent.py": parent})
    result = run("python parent.py", MILLPOND_RUN="record:{pid}.csv,limit:2GB")
    assert quiet_output(result).split() == ["2000000000", "1000000000", "None"]
    assert len(list(tmp_path.glob("*.csv"))) == 1


def test_python_that_uses_no_gpu_loads_nothing(run):
    source = """if True:
        import sys
        early = set(sys.modules)
        import importlib.util, numba
        assert importlib.util.find_spec("torch")
        assert "millpond" not in sys.modules
        assert "libmillpond.so" not in open("/proc/self/maps").read()
        print(*early)
    """
    plain, ours = (
        set(quiet_output(run(f"{start} python -c", source)).split())
        for start in ("", "millpond run --")
    )
    assert {name.partition(".")[0] for name in ours - plain} <= {"_millpond_startup", "__future__"}


def test_plain_command_starts_no_python_and_any_other_no_package(run, tmp_path):
    (tmp_path / "linked").symlink_to(COMMAND)
    for start in "millpond", "./linked":
        quiet_output(run(f"{start} run --limit 1GB -- true", PYTHONPROFILEIMPORTTIME=1))
    imports = run("./linked --version", PYTHONPROFILEIMPORTTIME=1).stderr.split()
    assert "_millpond_startup.command" in imports
    assert not {"millpond", "argparse"} & set(imports)


@pytest.mark.parametrize("first", ["millpond", "cupy", "rmm", "numba.cuda"])
def test_any_first_import_installs_once_for_all(run, first):
    source = f"""if True:
        import {first}, os, cupy, rmm, millpond
        from numba.cuda.cudadrv.driver import Context
        assert cupy.state.allocator and rmm.mr.resources and not millpond._core._default_pools()
        print(Context.manager_type.__module__, os.environ["MILLPOND_CONF"])
    """
    result = run("millpond run -- python -c", source, MILLPOND_RUN="limit:1GB")
    assert quiet_output(result) == "millpond.numba limit:1GB\n"


def test_threads_that_import_at_once_are_all_on_millpond(run):
    source = """if True:
        from concurrent.futures import ThreadPoolExecutor
        cupy, rmm, _ = ThreadPoolExecutor(3).map(__import__, ["cupy", "rmm", "millpond"])
        assert cupy.state.allocator and rmm.mr.resources
    """
    quiet_output(run("python -c", source, MILLPOND_RUN="1"))


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"MILLPOND_RUN": "1", "TORCH_BUILD": "2.9.1 13.0"}, "but this is 2.9.1"),
        ({"MILLPOND_RUN": "yes"}, "MILLPOND_RUN: 'yes' is none of"),
    ],
)
def test_failure_shows_at_each_import_of_the_framework(run, variables, message):
    source = """if True:
        for _ in range(2):
            try:
                import torch
            except (RuntimeError, ValueError) as error:
                print(error)
    """
    assert quiet_output(run("python -c", source, **variables)).count(message) == 2


@pytest.mark.parametrize("own", [None, "print('mine')", "import missing_module", "1 / 0"])
@pytest.mark.parametrize("prefixes", [1, 2])
def test_users_sitecustomize_and_path_are_as_without_the_prefix(run, tmp_path, own, prefixes):
    if own:
        write(tmp_path, {"site/sitecustomize.py": own})
    source = "import sys; print(sys.path, sys.modules.get('sitecustomize'))"
    path = f"{tmp_path}/site:relative" if own else None
    plain, ours = (
        run(f"{'millpond run -- ' * count} python -c", source, PYTHONPATH=path)
        for count in (0, prefixes)
    )
    assert (output(ours), ours.stderr) == (output(plain), plain.stderr)


def test_package_on_python_path_is_reached_without_the_pth_file(run, bare_python):
    path = f"{Path(millpond._core.__file__).parents[1]}:{Path(millpond.__file__).parents[1]}"
    line = f"{bare_python} -m millpond run --limit 1GB -- {bare_python} check.py"
    assert quiet_output(run(line, PYTHONPATH=f"{STAND_INS}:{path}")) == "1000000000\n"


def test_python_without_millpond_runs_on_with_one_warning(run, bare_python):
    source = "import subprocess, sys; subprocess.call([sys.executable, 'check.py'])"
    result = run(f"millpond run -- {bare_python} -c", source)
    assert output(result) == "False\n"
    (warning,) = result.stderr.splitlines()
    assert f"{bare_python} runs without millpond" in warning


def test_python_that_cannot_load_the_extension_runs_on_with_one_warning(run, tmp_path):
    write(tmp_path, {"millpond/__init__.py": "raise ImportError('built for another version')"})
    result = run(f"{COMMAND} run -- python -c", f"import rmm, torch\n{ON_MILLPOND}")
    assert output(result) == "False\n"
    (warning,) = result.stderr.splitlines()
    assert "built for another version" in warning


def other_pythons():
    found = [
        *Path.home().glob(".pyenv/versions/*/bin/python"),
        *Path("/usr/bin").glob("python[23]"),
    ]
    return sorted(map(str, found))


@pytest.mark.parametrize("python", other_pythons())
def test_any_other_python_keeps_its_path_and_sitecustomize(run, tmp_path, python):
    if run(f"{python} -c 'import millpond'").returncode == 0:
        pytest.skip("it has millpond")
    write(tmp_path, {"site/sitecustomize.py": "mark = 'mine'"})
    source = "import sys; print((sys.path, getattr(sys.modules.get('sitecustomize'), 'mark', 0)))"
    for path in None, tmp_path / "site":
        plain, ours = (
            run(f"{start} {python} -c", source, PYTHONPATH=path)
            for start in ("", "millpond run --")
        )
        assert output(ours) == output(plain)
        (warning,) = ours.stderr.splitlines()
        assert "runs without millpond" in warning


def test_exit_code_and_signal_are_the_commands(run):
    assert run("millpond run -- sh -c 'exit 42'").returncode == 42
    assert run("millpond run -- sh -c 'kill -TERM $$'").returncode == -signal.SIGTERM
    masks = "grep -E ^Sig(Ign|Blk) /proc/self/status"
    for start in "millpond", "python -m millpond":
        assert output(run(f"{start} run -- {masks}")) == output(run(masks))


def test_command_has_the_process_and_the_terminal():
    ours, theirs = pty.openpty()
    words = [COMMAND, "run", "--", "sh", "-c", "test -t 0 && test -t 1 && echo $$ && exec sleep 60"]
    with subprocess.Popen(words, stdin=theirs, stdout=theirs, env=environment()) as job:
        os.close(theirs)
        with os.fdopen(ours, "rb", buffering=0) as terminal:
            said = terminal.readline()
            job.send_signal(signal.SIGTERM)
            assert (int(said), job.wait()) == (job.pid, -signal.SIGTERM)


WHO = "import os; print('script' if os.environ['MILLPOND_RUN'] == 'script' else 'command')\n"


@pytest.mark.parametrize(
    ("target", "kind"),
    [
        ("job.py", "script"),
        ("./executable.py", "script"),
        ("folder", "script"),
        ("archive", "script"),
        ("plain", "script"),
        ("./executable", "script"),
        ("./with_env", "script"),
        ("python job.py", "command"),
        ("env python job.py", "command"),
        ("./shell", "command"),
        ("./bare_shell", "command"),
        ("venv/tool", "command"),
        ("on_path.py", "command"),
    ],
)
@pytest.mark.parametrize("start", ["millpond", "python -m millpond"])
def test_scripts_and_commands_are_told_apart(run, tmp_path, start, target, kind):
    files = {
        "job.py": WHO,
        "folder/__main__.py": WHO,
        "plain": WHO,
        "python/a.py": "",
        "env": "A=1",
    }
    write(tmp_path, files)
    with zipfile.ZipFile(tmp_path / "archive", "w") as archive:
        archive.writestr("__main__.py", WHO)
    programs = {
        "executable.py": f"#!/usr/bin/python3\n{WHO}",
        "executable": WHO,
        "with_env": f"#!/usr/bin/env python3\n{WHO}",
        "shell": "#!/bin/sh\npython job.py",
        "bare_shell": "python job.py",
        "venv/python": f'#!/bin/sh\nexec "{sys.executable}" "$@"',
        "venv/tool": f"#!{tmp_path}/venv/python\n{WHO}",
        "tools/on_path.py": f"#!/usr/bin/env python\n{WHO}",
    }
    for name, text in programs.items():
        add_program(tmp_path / name, text)
    path = f"{environment()['PATH']}:{tmp_path}/tools"
    assert quiet_output(run(f"{start} run -- {target}", PATH=path)) == f"{kind}\n"


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("-- no-such-command", 127, "no such command"),
        ("-- ./job.sh", 126, "Permission denied"),
        ("-- gone.py", 2, "can't open 'gone.py'"),
        ("echo ran", 2, "put -- before it"),
        ("--", 2, "-- COMMAND"),
        ("--limit lots -- echo ran", 2, "--limit: "),
        ("--limit 101% -- echo ran", 2, "--limit: "),
        ("--limit -- echo ran", 2, "--limit"),
        ("--overflow 1GiB,check:on -- echo ran", 2, "--overflow: "),
        ("--limt 1GiB -- echo ran", 2, "--limt"),
        ("--release-after 0 -- echo ran", 2, "--release-after: "),
        ("--release-after 1d check.py", 2, "--release-after: "),
        ("--flight 5 -- echo ran", 2, "need --record"),
        ("--record a.csv --flight 0 -- echo ran", 2, "--flight"),
        ("--record a.csv --sites rust -- echo ran", 2, "--sites"),
        ("--record missing/a.csv -- echo ran", 2, "is missing"),
        ("--record . -- echo ran", 2, "is a folder"),
    ],
)
def test_bad_command_line_runs_nothing(run, tmp_path, words, code, message):
    write(tmp_path, {"job.sh": "echo ran"})
    result = run(f"millpond run {words}")
    assert (result.returncode, result.stdout) == (code, "")
    assert message in result.stderr


@pytest.mark.parametrize("form", ["", "-- python"])
def test_both_forms_pass_the_same_settings(run, tmp_path, form):
    write(tmp_path, {"show.py": "import os; print(os.environ['MILLPOND_CONF'])"})
    flags = "--limit 80% --overflow 1GiB --release-after .5s --record {rank} --sites cpp --flight 9"
    settings = quiet_output(run(f"millpond run {flags} {form} show.py")).strip().split(",")
    expected = ["limit:80%", "overflow:1GiB", "release_after:.5s", "sites:cpp", "flight:9"]
    assert sorted(settings) == sorted([*expected, f'record:"{tmp_path}/{{rank}}"'])


@pytest.mark.parametrize(
    ("start", "variables"),
    [
        ("""millpond run --record 'a, "b".csv' --""", {}),
        ("millpond run --", {"MILLPOND_CONF": 'record:"a, ""b"".csv"'}),
        ("", {"MILLPOND_RUN": 'limit:1GB, Record = "a, ""b"".csv",sites:python'}),
    ],
)
def test_each_rank_records_to_a_file_of_its_own(run, tmp_path, start, variables):
    ranks = "RANK=1 python allocate.py 11 & RANK=2 python allocate.py 12 & python allocate.py 10"
    quiet_output(run(f"{start} sh -c", f"{ranks}; wait", **variables))
    assert traces(tmp_path) == {f'a, "b".rank{rank}.csv': 10 + rank for rank in range(3)}


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        ("RANK=9 LOCAL_RANK=1 NODE_RANK=1", "9"),
        ("LOCAL_RANK=1 NODE_RANK=0", "1"),
        ("LOCAL_RANK=1 NODE_RANK=2", "2-1"),
        ("NODE_RANK=2", "2-0"),
        ("SLURM_PROCID=0 SLURM_LOCALID=0 LOCAL_RANK=1 NODE_RANK=0", "1"),
        ("SLURM_PROCID=9 SLURM_LOCALID=1 LOCAL_RANK=1 NODE_RANK=1", "9"),
        ("LOCAL_RANK=-1", "0"),
    ],
)
def test_rank_is_the_innermost_launchers(run, tmp_path, variables, rank):
    quiet_output(run(f"millpond run --record a.csv -- env {variables} python allocate.py 1"))
    assert traces(tmp_path) == {f"a.rank{rank}.csv": 1}


def test_script_keeps_its_name_and_the_ranks_that_it_starts_get_theirs(run, tmp_path):
    parent = """
        import subprocess, cupy
        subprocess.run("LOCAL_RANK=1 NODE_RANK=0 python allocate.py 11", shell=True, check=True)
        cupy.state.allocator(10 * 512)
    """
    write(tmp_path, {"parent.py": parent})
    quiet_output(run("millpond run --record a.csv parent.py"))
    assert traces(tmp_path) == {"a.csv": 10, "a.rank1.csv": 11}


def test_name_with_a_placeholder_or_of_a_pipe_is_kept(run, tmp_path):
    quiet_output(run("millpond run --record {rank}.csv -- python allocate.py 1"))
    assert traces(tmp_path) == {"0.csv": 1}
    piped = quiet_output(run("millpond run --record /dev/stdout -- python allocate.py 1"))
    assert ",allocate," in piped


@pytest.mark.parametrize("start", ["millpond", "python -m millpond"])
def test_shell_that_recorded_a_job_reads_its_trace(run, tmp_path, start):
    job = {"MILLPOND_RUN": "record:a.csv,limit:1GB"}
    quiet_output(run("python allocate.py 1", **job))
    quiet_output(run(f"{start} report a.rank0.csv", **job))
    assert '"limit_bytes": 1000000000' in quiet_output(run(f"{start} info --json", **job))
    assert traces(tmp_path) == {"a.rank0.csv": 1}


SPAWNS = """
import contextlib, multiprocessing, runpy, sys
if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        if sys.argv[1:]:
            from millpond import memory_saver
            stack.enter_context(memory_saver.configure_subprocess())
        context = multiprocessing.get_context("spawn")
        child = context.Process(target=runpy.run_path, args=["check.py"])
        child.start()
    child.join()
"""


@pytest.mark.parametrize("line", ["python -S -m millpond run spawns.py", "python spawns.py saver"])
def test_spawned_child_is_reached_without_a_start_up_file(run, tmp_path, line):
    write(tmp_path, {"spawns.py": SPAWNS})
    path = f"{STAND_INS}:{Path(millpond.__file__).parents[1]}"
    assert quiet_output(run(line, PYTHONPATH=path, MILLPOND_CONF="limit:1GB")) == "1000000000\n"
