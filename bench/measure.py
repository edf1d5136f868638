"""Runs a peer's jobs in its own process, and carries on after a crash or a hang."""

import json
import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from plan import Json, Peer
from programs import TORCH_PROGRAMS, find_torch, program_name

# They would change what "default options" means.
SETTINGS = ("MILLPOND_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING")
TIMED_OUT = "timed out"
NO_FIGURES = "the program gave no figures"
MOST_TIMEOUTS = 2
START_SECONDS = 30


def _environment(peer: Peer, programs: Path) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in SETTINGS}
    folders = [str(programs.parent / "lib"), environment.get("LD_LIBRARY_PATH", "")]
    if peer.library in TORCH_PROGRAMS and (torch := find_torch()) is not None:
        folders.append(str(torch / "lib"))
    return {
        **environment,
        **peer.environment,
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders)),
    }


def _run(peer: Peer, programs: Path, jobs: Sequence[Json]) -> tuple[list[Json], str]:
    """The lines that the process printed, and why it failed, or "" if it didn't."""
    command = [str(programs / program_name(peer.library)), peer.variant, *map(json.dumps, jobs)]
    try:
        # The program times each job out by itself; this is for one that can't even do that.
        process = subprocess.run(
            command,
            env=_environment(peer, programs),
            capture_output=True,
            timeout=START_SECONDS + sum(job["timeout_seconds"] for job in jobs),
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        return _parse(error.stdout or b""), TIMED_OUT
    except FileNotFoundError:
        return [], "not built" + ("; see --install-torch" if peer.library in TORCH_PROGRAMS else "")
    except OSError as error:
        return [], str(error)

    lines = _parse(process.stdout)
    errors = [line["error"] for line in lines if "error" in line]
    if errors:
        return lines, errors[0]
    code = process.returncode
    if code == 0:
        return lines, ""
    if code == -signal.SIGALRM:
        return lines, TIMED_OUT
    ending = f"exit status {code}" if code >= 0 else signal.strsignal(-code)
    return lines, f"{ending} {process.stderr.decode(errors='replace')[-1000:]}".strip()


def _parse(output: bytes) -> list[Json]:
    # Peers log to standard output too.
    lines = []
    for text in output.decode(errors="replace").splitlines():
        if text.startswith("{"):
            with suppress(json.JSONDecodeError):
                lines.append(json.loads(text))
    return lines


def measure(peer: Peer, programs: Path, jobs: Sequence[Json]) -> Json:
    """Returns `machine`, and `jobs`: each job with its `figures`, its `error`, or both.

    A job has both if it failed while cleaning up.
    """
    machine = None
    done: list[Json] = []
    timeouts = 0
    while len(done) < len(jobs):
        lines, cause = _run(peer, programs, jobs[len(done) :])
        started = []
        for line in lines:
            machine = line.get("machine", machine)
            if "started" in line:
                started.append(line["started"])
            elif "figures" in line:
                started[-1]["figures"] = line["figures"]
        for job in started:
            if "figures" not in job:
                job["error"] = cause or NO_FIGURES
            elif cause and job is started[-1]:
                job["error"] = f"while cleaning up: {cause}"
        done += started
        timeouts += cause == TIMED_OUT
        if not started or timeouts == MOST_TIMEOUTS:
            done += [
                {**job, "error": f"not run: {cause or NO_FIGURES}"} for job in jobs[len(done) :]
            ]
    return {"machine": machine, "jobs": done}
