"""Joins the manual's C++ blocks into two programs, whose argument names the block to run."""

import importlib.util
import os
import re
import subprocess
from pathlib import Path

import millpond
from pages import ROOT, blocks

SURROUNDINGS = Path(__file__).with_name("surroundings.hpp")
INCLUDE = re.compile(r"^#include.*", re.M)
MAIN = "int main() {"


def mentions(block, pattern):
    return re.search(pattern, re.sub(r"//.*", "", block.text)) is not None


def needs_rmm(block):
    """RMM also brings a CCCL that is newer than the toolkit's."""
    return mentions(block, r"rmm::|cuda::make_buffer")


def needs_nvcc(block):
    return needs_rmm(block) or mentions(block, r"<<<|thrust|device_vector|cub::|\bcuda(::|[A-Z])")


def find_rmm():
    """The folder with the packages librmm and rapids_logger: the build's, or else Python's."""
    folders = sorted(ROOT.glob(".deps/librmm-*[0-9]/librmm"))
    if spec := importlib.util.find_spec("librmm"):
        folders.insert(0, Path(spec.submodule_search_locations[0]))
    return folders[-1].parent if folders else None


RMM = find_rmm()
HOST_BLOCKS = [each for each in blocks("cpp") if not needs_nvcc(each)]
NVCC_BLOCKS = [each for each in blocks("cpp") if needs_nvcc(each)]


def definition(block):
    """The block's own includes, and a namespace in which `run` runs it."""
    at_source = f'#line {block.line} "{ROOT / block.page}"\n'
    code = at_source + INCLUDE.sub("", block.text)
    given = f"{Path(block.page).stem}_page"
    if f"struct {given} " not in SURROUNDINGS.read_text():
        given = "any_page"
    if MAIN in code:
        code = code.replace(MAIN, "void run() {")
    elif resource := re.search(r"^class (\w+) : public millpond::resource_base", code, re.M):
        code += f"void run() {{ surroundings::{given} given; "
        code += f"given.use({resource[1]}{{given.upstream}}); }}\n"
    else:
        code = f"struct fragment : surroundings::{given} {{ void body() {{\n{code}}} }};\n"
        code += "void run() { fragment each; each.body(); }\n"
    return "\n".join([*INCLUDE.findall(block.text), f"namespace {space(block)} {{", code, "}\n"])


def space(block):
    return re.sub(r"\W", "_", str(block))


def source(chosen, includes, epilogue):
    # Whole programs come first, so that they get nothing from the surroundings.
    parts = [definition(each) for each in chosen if MAIN in each.text]
    parts += [f'#include "{SURROUNDINGS}"', includes]
    parts += [definition(each) for each in chosen if MAIN not in each.text]
    cases = [f'if (name == "{each}") {space(each)}::run(); else' for each in chosen]
    parts += ["int main(int, char** words) {", "const std::string name = words[1];"]
    parts += ["millpond::set_error_handler([](const auto& report) {"]
    parts += ["std::cerr << report.message; std::abort(); });"]
    return "\n".join([*parts, *cases, "return 2;", epilogue, "}\n"])


def link_flags(folder, *names):
    return [f"-L{folder}", "-Xlinker", f"-rpath={folder}", *(f"-l{name}" for name in names)]


class Build:
    """A compiler that works while other tests run."""

    def __init__(self, folder, name, text, command):
        self._program = folder / Path(name).stem
        self._log = folder / f"{name}.log"
        (folder / name).write_text(text)
        compiler, *flags = command
        flags += [f"-I{millpond.get_include()}"]
        flags += link_flags(millpond.get_library_dir(), "millpond")
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [compiler, folder / name, "-o", self._program, *flags], stdout=log, stderr=log
            )

    def wait(self):
        return self._process.wait()

    def program(self):
        assert self.wait() == 0, self._log.read_text()[:8000]
        return self._program


def host_compiler(standard):
    return [os.environ.get("CXX", "c++"), f"-std=c++{standard}", "-pthread"]


def build_host_blocks(folder):
    command = [*host_compiler(20), f"-I{ROOT / 'simulator/include'}"]
    command += link_flags(millpond.get_library_dir(), "millpond_simulator")
    includes = "#include <millpond_simulator/control.hpp>"
    text = source(HOST_BLOCKS, includes, "return millpond::simulator::violation_count() != 0;")
    return Build(folder, "host.cpp", text, command)


def build_nvcc_blocks(folder):
    command = ["nvcc", "-std=c++17", "-arch=compute_75"]
    if RMM:
        includes = "librmm/include/rapids", "librmm/include", "rapids_logger/include"
        command += ["-DMANUAL_HAS_RMM", *(f"-I{RMM / each}" for each in includes)]
        # librmm.so can't find the logger by itself, so the program has to load it.
        command += ["-Xlinker", "--no-as-needed", *link_flags(RMM / "librmm/lib64", "rmm")]
        command += link_flags(RMM / "rapids_logger/lib64", "rapids_logger")
    chosen = [each for each in NVCC_BLOCKS if RMM or not needs_rmm(each)]
    epilogue = "return cudaDeviceSynchronize() != cudaSuccess || cudaGetLastError() != cudaSuccess;"
    return Build(folder, "kernels.cu", source(chosen, "", epilogue), command)


def build_example(folder, name):
    return Build(folder, name, (ROOT / "examples" / name).read_text(), host_compiler(17))
