"""Runs clang-tidy over the project's sources, CUDA ones too, on every core."""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def cuda_flags(nvcc_command: list[str]) -> list[str]:
    """The flags with which clang parses a file that nvcc builds."""
    toolkit = Path(shutil.which(nvcc_command[0]) or nvcc_command[0]).resolve().parents[1]
    flags = ["-xcuda", "--cuda-host-only", f"--cuda-path={toolkit}", "-Wno-unknown-cuda-version"]
    flags += ["-isystem", str(toolkit / "include" / "cccl")]
    words = iter(nvcc_command)
    for word in words:
        if word.startswith(("-I", "-D", "-std=")):
            flags.append(word)
        elif word.startswith("-isystem"):
            flags += ["-isystem", word.removeprefix("-isystem").lstrip("=") or next(words)]
    return flags


def is_unity(unit: Path) -> bool:
    return unit.parent.name == "Unity"


def members(unit: Path) -> list[Path]:
    """The sources of a translation unit."""
    if not is_unity(unit):
        return [unit]
    return [Path(name).resolve() for name in re.findall(r'#include "(.+)"', unit.read_text())]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clang_tidy")
    parser.add_argument("build", type=Path, help="the folder with compile_commands.json")
    parser.add_argument("files", type=Path, nargs="+", help="headers are checked where included")
    arguments = parser.parse_args()

    database = json.loads((arguments.build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in database}
    sources = [file.resolve() for file in arguments.files if file.suffix in (".cpp", ".cu")]
    # Most of the time goes into headers, so sources that are compiled together are checked so too.
    units = {member: unit for unit in commands for member in members(unit)}
    for source in sources:
        if source not in units:
            print(f"Not built in this configuration, so not checked: {source}")

    def passes(source: Path) -> bool:
        # Compiler warnings are the compiler's to judge, and clang's differ from GCC's.
        command = [arguments.clang_tidy, "--quiet", "--extra-arg=-w", str(source)]
        command.append(f"--config-file={Path(__file__).parents[1] / '.clang-tidy'}")
        if is_unity(source):
            command.append("--checks=-bugprone-suspicious-include")
        if source.suffix == ".cu":
            command += ["--", *cuda_flags(shlex.split(commands[source]))]
        else:
            command += ["-p", str(arguments.build)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            print(result.stdout + result.stderr, end="", flush=True)
        return result.returncode == 0

    # The slowest start first.
    built = sorted(
        {units[source] for source in sources if source in units},
        key=lambda file: (not is_unity(file), file.suffix != ".cu", file),
    )
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as workers:
        verdicts = list(workers.map(passes, built))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
