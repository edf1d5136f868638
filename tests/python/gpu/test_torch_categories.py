"""What the report says of a recorded PyTorch job."""

import json

import pytest
from programs import MIB, output, python, write


def recorded(folder, job):
    """The job's report, and a text that explains a failure."""
    pytest.importorskip("torch")
    write(folder, {"job.py": job})
    flags = "--record", "job.csv", "--sites", "python"
    ran = python("-m", "millpond", "run", *flags, "job.py", cwd=folder)
    assert "refused" in output(ran)
    report = json.loads(output(python("-m", "millpond", "report", "--json", "job.csv", cwd=folder)))
    return report, f"{ran.stderr}\n{report['findings']}\n{(folder / 'job.csv').read_text()}"


def shares(report, facet):
    return {row["name"]: row["bytes"] / MIB for row in report["last_failure"][f"by_{facet}"]}


# The request that fails marks a moment at which every category's bytes are known.
JOB = """
    import torch
    from torch import nn
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(2))).cuda()
    optimizer = torch.optim.{optimizer}
    batch = torch.ones(1024, 2048, device="cuda")
    for step in range(3):
        optimizer.zero_grad()
        result = model(batch)
        result.square().mean().backward()
        if step == 1:
            try:
                torch.empty(1 << 39, dtype=torch.uint8, device="cuda")
            except torch.OutOfMemoryError:
                print("refused")
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("optimizer", "state"),
    [
        ("Adam(model.parameters())", 64),
        ("SGD(model.parameters(), momentum=0.9)", 32),
        ("SGD(model.parameters())", 0),
    ],
    ids=["adam", "momentum", "no_state"],
)
def test_recording_splits_the_live_bytes_and_names_nodes(tmp_path, optimizer, state):
    report, seen = recorded(tmp_path, JOB.format(optimizer=optimizer))
    found = {"optimizer state": 0} | shares(report, "category")
    # The batch, and cuBLAS's workspaces.
    assert found.pop("other", 0) >= 8, seen
    expected = {"parameters": 32, "gradients": 32, "optimizer state": state, "activations": 8}
    assert found == expected, seen
    assert "What it was for" in [each["topic"] for each in report["findings"]], seen
    assert shares(report, "site").get("MmBackward0", 0) >= 32, seen


# The request fails in the first layer's backward pass, for which its weight was gathered again.
SHARDED_JOB = """
    import torch
    from torch import distributed, nn
    from torch.distributed import fsdp
    from torch.testing._internal.distributed.fake_pg import FakeStore

    class Fails(torch.autograd.Function):
        forward = staticmethod(lambda context, value: value.clone())

        @staticmethod
        def backward(context, gradient):
            try:
                torch.empty(1 << 39, dtype=torch.uint8, device="cuda")
            except torch.OutOfMemoryError:
                print("refused")
                return gradient

    class Layer(nn.Linear):
        def forward(self, value):
            return Fails.apply(super().forward(value))

    distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    layers = [fsdp.{shard}(Layer(2048, 2048, bias=False).cuda()) for _ in range(2)]
    model = fsdp.{shard}(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters())
    model(torch.ones(8, 2048, device="cuda")).sum().backward()
    optimizer.step()
    # PyTorch aborts if its thread lets go of FSDP's callbacks while Python is ending.
    torch.ones(1, device="cuda", requires_grad=True).sum().backward()
"""


@pytest.mark.parametrize("shard", ["fully_shard", "FullyShardedDataParallel"])
def test_weights_gathered_in_the_backward_pass_are_parameters(tmp_path, shard):
    report, seen = recorded(tmp_path, SHARDED_JOB.format(shard=shard))
    # A quarter of each weight, and the whole of one.
    assert shares(report, "category")["parameters"] == 2 * 4 + 16, seen
