"""The manual's Python and C++."""

import ast
import csv
import importlib.util
import re

import pytest
from cpp_units import HOST_BLOCKS, NVCC_BLOCKS, RMM, needs_rmm
from pages import blocks


def frameworks(block):
    return re.findall(r"^(?:import|from) (torch|cupy|numba|rmm|jax)\b", block.text, re.M)


def python_cases():
    for block in blocks("python"):
        yield pytest.param(block, marks=[pytest.mark.gpu] if frameworks(block) else [])


@pytest.mark.parametrize("block", list(filter(frameworks, blocks("python"))), ids=str)
def test_python_block_for_a_gpu_parses(block):
    assert ast.parse(block.text).body


@pytest.mark.parametrize("block", list(python_cases()), ids=str)
def test_python_block_runs(block, shell, tmp_path):
    for name in frameworks(block):
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"{name} is not installed")
    (tmp_path / "block.py").write_text("\n" * (block.line - 1) + block.text)
    complaints = shell("python block.py").stderr
    if frameworks(block):
        assert "millpond" not in re.sub(r"millpond: compiling.*", "", complaints)
    else:
        assert complaints == ""
    for trace in tmp_path.glob("*.csv"):
        assert ",allocate," in trace.read_text()


def test_recording_block_names_its_scope(shell, tmp_path):
    (block,) = (each for each in blocks("python") if each.page == "docs/recording.md")
    shell('python -c "$1"', block.text)
    first, *_ = csv.DictReader((tmp_path / "job.csv").read_text().splitlines())
    assert first["Scope"] == "load"


@pytest.mark.parametrize("block", HOST_BLOCKS, ids=str)
def test_cpp_block_runs_with_no_fault_or_race(block, host_blocks, shell):
    assert shell('"$@"', host_blocks, str(block)).stderr == ""


def skip_without_its_library(block):
    if needs_rmm(block) and not RMM:
        pytest.skip("needs the package librmm")


@pytest.mark.parametrize("block", NVCC_BLOCKS, ids=str)
def test_cuda_block_compiles(block, nvcc_blocks):
    skip_without_its_library(block)
    assert str(block).encode() in nvcc_blocks.read_bytes()


@pytest.mark.gpu
@pytest.mark.parametrize("block", NVCC_BLOCKS, ids=str)
def test_cuda_block_runs(block, nvcc_blocks, shell):
    skip_without_its_library(block)
    assert shell('"$@"', nvcc_blocks, str(block)).stderr == ""
