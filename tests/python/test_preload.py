"""Programs that know only the driver, behind the prefix. tests/preload has each call's contract."""

import csv
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import millpond
import pytest

PRELUDE = """
import ctypes, os, subprocess, sys
from ctypes import byref, c_size_t as word

driver = ctypes.CDLL("libcuda.so.1")

def call(name, *arguments):
    found = ctypes.c_void_p()
    assert driver.cuGetProcAddress_v2(name.encode(), byref(found), 12000, word(0), None) == 0
    return ctypes.CFUNCTYPE(ctypes.c_int)(found.value)(*arguments)

def use_device(ordinal):
    context = ctypes.c_void_p()
    assert call("cuDevicePrimaryCtxRetain", byref(context), ordinal) == 0
    assert call("cuCtxSetCurrent", context) == 0

def take(size, value=None):
    block = word()
    assert call("cuMemAlloc", byref(block), word(size)) == 0
    if value is not None:
        fill(block, value, size)
    return block

def fill(block, value, size):
    assert call("cuMemsetD8Async", block, value, word(size), None) == 0
    assert call("cuCtxSynchronize") == 0

def first_byte(block):
    value = ctypes.c_ubyte()
    assert call("cuMemcpyAsync", byref(value), block, word(1), None) == 0
    assert call("cuCtxSynchronize") == 0
    return value.value

class Handle(ctypes.Structure):
    _fields_ = [("words", word * 8)]

MIB = 1 << 20
assert call("cuInit", 0) == 0
use_device(0)
"""
PREFIX = [sys.executable, "-m", "millpond", "run"]


@pytest.fixture
def run(tmp_path):
    """On the simulator, that stands in for the driver's file."""
    variables = {"MILLPOND_CONF": "", "MILLPOND_RUN": ""}
    if os.environ.get("MILLPOND_DRIVER") == "simulated":
        simulator = Path(millpond.get_library_dir(), "libmillpond_simulator.so")
        (tmp_path / "libcuda.so.1").symlink_to(simulator)
        variables["LD_LIBRARY_PATH"] = str(tmp_path)

    def run(source, *options, code=0, prefix=PREFIX, **more):
        (tmp_path / "program.py").write_text(PRELUDE + textwrap.dedent(source))
        command = [*prefix, *options, *(["--"] if prefix else []), sys.executable, "program.py"]
        environment = os.environ | variables | more
        result = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=60
        )
        assert result.returncode == code, result.stderr
        return result.stderr

    return run


def counts(errors):
    found = re.fullmatch(r"millpond: served (\d+) allocations .* left (\d+) to CUDA\n", errors)
    return int(found[1]), int(found[2])


LOOP = 'for _ in range(7): assert call("cuMemFree", take(4 * MIB)) == 0'


def test_summary_counts_what_was_served_and_only_on_request(run):
    assert counts(run(LOOP, "--preload", "summary")) == (7, 0)
    assert run(LOOP) == ""
    assert counts(run(LOOP, "--preload=summary", MILLPOND_CONF="backend:chunks")) == (0, 7)
    sanitized = run(LOOP, "--preload=summary", NV_SANITIZER_INJECTION_PORT_BASE="49152")
    assert counts(sanitized) == (0, 7)
    assert "is not on, off or summary" in run(LOOP, "--preload", "yes", code=2)


def test_summary_counts_each_kind_that_is_left_to_cuda(run):
    source = """
        block, pool = word(), word()
        assert call("cuMemAllocManaged", byref(block), word(MIB), 1) == 0
        # Both say: pinned, no handle, on a device, number 0.
        kind = (ctypes.c_int * 32)(1, 0, 1, 0)
        assert call("cuMemCreate", byref(block), word(2 * MIB), kind, word(0)) == 0
        assert call("cuMemPoolCreate", byref(pool), kind) == 0
        assert call("cuMemAllocFromPoolAsync", byref(block), word(MIB), pool, None) == 0
    """
    assert counts(run(source, "--preload", "summary")) == (0, 3)


def test_library_can_be_preloaded_by_hand_and_switched_off(run):
    library = str(Path(millpond.get_library_dir(), "libmillpond_preload.so"))
    errors = run(LOOP, prefix=[], LD_PRELOAD=library, MILLPOND_PRELOAD="summary")
    assert counts(errors) == (7, 0)
    unloaded = LOOP + '\nassert "libmillpond.so" not in open("/proc/self/maps").read()'
    run(unloaded, prefix=[], LD_PRELOAD=library, MILLPOND_PRELOAD="off")
    run(unloaded + '\nassert "LD_PRELOAD" not in os.environ', "--preload", "off")


def test_library_without_its_neighbour_warns_and_passes_all_on(run, tmp_path):
    alone = shutil.copy(Path(millpond.get_library_dir(), "libmillpond_preload.so"), tmp_path)
    (line,) = run(LOOP, prefix=[], LD_PRELOAD=alone).splitlines()
    assert "runs without the pool" in line


def test_process_without_cuda_loads_nothing_more():
    result = subprocess.run([*PREFIX, "--", "cat", "/proc/self/maps"], capture_output=True)
    assert set(re.findall(rb"lib(?:millpond|cuda|stdc)[^.]*", result.stdout)) == {
        b"libmillpond_preload"
    }


def test_limit_holds_and_is_the_size_of_the_card(run):
    source = """
        free, total = word(), word()
        assert call("cuMemGetInfo", byref(free), byref(total)) == 0
        assert free.value == total.value == 64 * MIB
        block = take(60 * MIB)
        assert call("cuMemAlloc", byref(word()), word(8 * MIB)) == 2
        assert call("cuMemFree", block) == 0
        assert call("cuMemGetInfo", byref(free), byref(total)) == 0
        assert free.value == total.value == 64 * MIB
    """
    assert run(source, "--limit", "64MiB") == ""


def test_overflow_serves_what_the_limit_would_refuse(run):
    source = "assert first_byte(take(48 * MIB, 5)) == 5"
    assert "overflow" in run(source, "--limit", "32MiB", "--overflow", "64MiB")


def test_bad_setting_fails_the_request_and_is_named(run):
    source = 'assert call("cuMemAlloc", byref(word()), word(1)) == 1'
    assert "limt" in run(source, MILLPOND_CONF="limt:1GiB")


def test_recording_has_the_programs_blocks_and_sites(run, tmp_path):
    run(LOOP, "--record", "job.csv", "--sites", "cpp")
    lines = (tmp_path / "job.rank0.csv").read_text().splitlines()
    rows = list(csv.DictReader(line for line in lines if not line.startswith("#")))
    taken = [row for row in rows if row["Action"] == "allocate"]
    assert [int(row["Size"]) for row in taken] == [4 << 20] * 7
    assert all(row["Site"] and "millpond" not in row["Site"] for row in taken), taken[0]


def test_checking_mode_finds_an_overrun(run):
    source = """
        block = take(1000)
        fill(block, 1, 1001)
        call("cuMemFree", block)
        for _ in range(50):
            call("cuMemFree", take(1000))
    """
    assert "block of 1000 bytes" in run(source, MILLPOND_CONF="check:on")


def test_python_shares_the_pool_and_its_regions_take_no_librarys_state(run):
    source = """
        state = take(MIB, 1)
        import millpond
        assert millpond.default_pool().usage().live_bytes == MIB
        with millpond.region("cache", keep=False):
            buffer, handle = millpond.Buffer(MIB), take(MIB, 2)
        millpond.sleep()
        assert millpond.default_pool().usage().sleeping_bytes == MIB
        assert first_byte(handle) == 2
    """
    assert run(source) == ""


@pytest.mark.parametrize("settings", ["", "check:on"])
def test_ipc_handle_opens_at_its_block_in_another_process(run, settings):
    source = """
        handle, opened, again = Handle(), word(), word()
        if sys.argv[1:]:
            handle = Handle.from_buffer_copy(bytes.fromhex(sys.argv[1]))
            if "LD_PRELOAD" not in os.environ:
                sys.exit(call("cuIpcOpenMemHandle", byref(opened), handle, 1) == 0)
            for each in opened, again:
                assert call("cuIpcOpenMemHandle", byref(each), handle, 1) == 0
            assert call("cuIpcCloseMemHandle", again) == 0
            assert opened.value == again.value and first_byte(opened) == 2
            fill(opened, 3, 5000)
            assert call("cuIpcCloseMemHandle", opened) == 0
            sys.exit(call("cuIpcCloseMemHandle", opened) == 0)
        blocks = [take(5000, value) for value in (1, 2, 4)]
        assert call("cuIpcGetMemHandle", byref(handle), blocks[1]) == 0
        other = [sys.executable, __file__, bytes(handle).hex()]
        subprocess.run(other, check=True)
        assert [first_byte(each) for each in blocks] == [1, 3, 4]
        del os.environ["LD_PRELOAD"]
        subprocess.run(other, check=True)
        for each in blocks:
            assert call("cuMemFree", each) == 0
    """
    assert run(source, MILLPOND_CONF=settings) == ""
