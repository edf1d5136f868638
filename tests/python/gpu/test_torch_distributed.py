"""`torchrun -m millpond run`, with DistributedDataParallel and both kinds of FSDP."""

import json
import socket
import sys
from pathlib import Path

import pytest
from torch_harness import GIB, check, environment, needs_torch, run_command

SCRIPT = Path(__file__).with_name("torch_train.py")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@needs_torch
@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2)])
def test_ranks_train_as_one_process_does_within_a_limit_each(backend, ranks, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*torchrun, "-m", "millpond", "run", "--limit", "1GiB", SCRIPT, backend]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    check(run_command(command, environment("millpond") | loopback, tmp_path, 90), tmp_path)

    print((tmp_path / "log").read_text(errors="replace")[-6000:])
    for rank in range(ranks):
        report = json.loads((tmp_path / f"rank-{rank}.json").read_text())
        assert report["allocator"] == "millpond"
        expected = report["reference"]
        assert expected[-1] < 0.9 * expected[0], "too little training to show a wrong gradient"
        close = pytest.approx(expected, rel=1e-4)
        assert report["losses"] == {"ddp": close, "fsdp": close, "fully_shard": close}
        assert report["fits"] == {"0.75": True, "1.25": False}
        assert 0.75 * GIB <= report["peak_reserved"] <= GIB
