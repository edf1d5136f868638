"""The checking mode under an unchanged PyTorch program."""

import pytest
from programs import output, python, write

TRAINING = """
    import torch
    torch.manual_seed(0)
    layers = torch.nn.Linear(100, 333), torch.nn.GELU(), torch.nn.Linear(333, 7)
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for rows in range(50, 70):
        optimizer.zero_grad()
        loss = model(torch.randn(rows, 100).cuda()).square().mean()
        loss.backward()
        optimizer.step()
    print(loss.item())
"""

OVERRUN = """
    import cupy, torch
    tensor = torch.zeros(100, dtype=torch.uint8, device="cuda")
    cupy.cuda.runtime.memset(tensor.data_ptr(), 1, 101)
    del tensor
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
"""


def run(folder, source, settings):
    write(folder, {"job.py": source})
    return python("-m", "millpond", "run", "job.py", cwd=folder, MILLPOND_CONF=settings)


def test_checked_training_gives_the_same_loss_and_no_report(tmp_path):
    pytest.importorskip("torch")
    checked = run(tmp_path, TRAINING, "check:on")
    assert float(output(checked)) == float(output(run(tmp_path, TRAINING, None)))
    assert "millpond: " not in checked.stderr.replace("millpond: compiling", "")


def test_one_byte_past_a_tensor_is_reported_with_its_line(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("cupy")
    result = run(tmp_path, OVERRUN, "check:on,sites:python")
    output(result)
    assert "block of 100 bytes" in result.stderr, result.stderr
    assert "job.py:3" in result.stderr, result.stderr
