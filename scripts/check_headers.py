"""Compiles the public headers as C++17 and C++20 under g++, clang++ and nvcc, warnings as errors.

Every compiler and standard sees all headers at once, with their templates instantiated. Each header
also compiles alone, under one host compiler and standard in turn, or under all with --every.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
USES = ROOT / "tests/headers/uses.cpp"
STANDARDS = ("-std=c++17", "-std=c++20")
WARNINGS = ("-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Werror")


def foreign_needs(header: Path) -> set[str]:
    """Which of Thrust and RMM the header includes, directly or not."""
    needs = set()
    for line in header.read_text().splitlines():
        if line.startswith("#include <"):
            name = line.removeprefix("#include <").partition(">")[0]
            if name.startswith("millpond/"):
                needs |= foreign_needs(ROOT / "include" / name)
            elif name.startswith(("thrust/", "rmm/")):
                needs.add(name.partition("/")[0])
    return needs


def commands(arguments: argparse.Namespace, scratch: Path) -> Iterator[list[str]]:
    # The other headers get no folder but ours.
    folders: dict[str, list[Path]] = {}
    if arguments.nvcc:
        folders["thrust"] = [path for each in arguments.toolkit for path in (each, each / "cccl")]
    if arguments.rmm:
        folders["rmm"] = [arguments.rmm / "librmm/include"]

    def command(compiler: str, standard: str, source: Path, headers: list[Path]) -> list[str]:
        needs = set().union(*map(foreign_needs, headers))
        words = [compiler, standard, f"-I{ROOT / 'include'}"]
        if "rmm" in needs:
            # RMM insists on its own CCCL, and nvcc searches system folders after the toolkit's.
            words.append(f"-I{arguments.rmm / 'librmm/include/rapids'}")
            needs.add("thrust")
        for need in sorted(needs):
            words += [word for path in folders[need] for word in ("-isystem", str(path))]
        words += [word for header in headers for word in ("-include", str(header))]
        if compiler != arguments.nvcc:
            return [*words, "-fsyntax-only", "-Wpedantic", *WARNINGS, str(source)]
        # An object is the only way to have nvcc's host compiler see its output.
        output = tempfile.mkdtemp(dir=scratch)
        words += ["-x=cu", "-c", "-arch=compute_75", "-Werror=all-warnings", "-o", f"{output}/o"]
        return [*words, f"-Xcompiler={','.join(WARNINGS)}", str(source)]

    headers = sorted((ROOT / "include/millpond").glob("*.hpp"))
    for header in [each for each in headers if not foreign_needs(each) <= folders.keys()]:
        print(f"Its library is missing, so not checked: {header.name}")
        headers.remove(header)
    empty = scratch / "empty.cpp"
    empty.write_text("int main() {}\n")
    hosts = list(product(arguments.compilers, STANDARDS))
    everyone = [*product([arguments.nvcc] if arguments.nvcc else [], STANDARDS), *hosts]

    # Thrust's headers take seconds each time, and the build gives them to nvcc as C++17.
    if arguments.nvcc:
        thrust = [header for header in headers if "thrust" in foreign_needs(header)]
        yield command(arguments.nvcc, STANDARDS[-1], empty, thrust)
    plain = [header for header in headers if not foreign_needs(header)]
    for compiler, standard in everyone:
        yield command(compiler, standard, USES, plain)
    for turn, header in enumerate(headers):
        choices = everyone if arguments.every else hosts
        if "rmm" in foreign_needs(header):
            # Clang 14 rejects RMM's own headers.
            choices = [each for each in choices if "clang" not in Path(each[0]).name]
        if choices and not arguments.every:
            choices = [choices[turn % len(choices)]]
        for compiler, standard in choices:
            yield command(compiler, standard, empty, [header])


def passes(command: list[str]) -> bool:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(" ".join(command), result.stdout + result.stderr, sep="\n", flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("compilers", nargs="+", help="the host compilers")
    parser.add_argument("--nvcc")
    parser.add_argument("--toolkit", type=Path, nargs="*", default=[], help="its include folders")
    parser.add_argument("--rmm", type=Path, help="the folder that holds the package librmm")
    every = "MILLPOND_EVERY_HEADER" in os.environ
    parser.add_argument("--every", action="store_true", default=every)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        ThreadPoolExecutor(len(os.sched_getaffinity(0))) as workers,
    ):
        verdicts = list(workers.map(passes, commands(arguments, Path(scratch))))
    print(f"{sum(verdicts)} of {len(verdicts)} compilations passed")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
