"""Configures the manual's CMake. tests/package builds and runs a consumer in the same ways."""

import re
import shutil
import tarfile

import millpond
import pytest
from cmake_project import write_project
from pages import ROOT, blocks


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
@pytest.mark.parametrize("block", blocks("cmake"), ids=str)
def test_cmake_block_gives_a_program_our_headers(block, shell, tmp_path):
    write_project(tmp_path, block)
    (tmp_path / "third_party").mkdir()
    (tmp_path / "third_party/millpond").symlink_to(ROOT)
    with tarfile.open(tmp_path / "millpond.tar", "w") as archive:
        for part in "CMakeLists.txt", "cmake", "include", "requirements", "simulator", "src":
            archive.add(ROOT / part, f"millpond/{part}")
    variables = {
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
        "CMAKE_PREFIX_PATH": f"{millpond.get_library_dir()}/..",
        "MILLPOND_DEPS_DIR": ROOT / ".deps",
        "millpond_archive": tmp_path / "millpond.tar",
    }
    shell('cmake -B build "$@"', *(f"-D{name}={value}" for name, value in variables.items()))
    commands = (tmp_path / "build/compile_commands.json").read_text()
    assert re.search(r"millpond[^ ]*/include .*main\.cpp", commands)
