"""What the report says of the files that PyTorch writes on a GPU."""

import json

import pytest
from programs import output, python, write
from torch_harness import needs_torch

JOB = """
    import json, torch
    from torch import nn
    torch.cuda.memory._record_memory_history(stacks="python")
    with torch.profiler.profile(profile_memory=True, with_stack=True) as profile:
        model = nn.Sequential(nn.Linear(1000, 3000), nn.GELU(), nn.Linear(3000, 10)).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        side = torch.cuda.Stream()
        for rows in 700, 9000, 2500:
            with torch.cuda.stream(side):
                batch = torch.randn(rows, 1000, device="cuda")
            torch.cuda.synchronize()
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.cuda.memory._dump_snapshot("job.pickle")
    profile.export_chrome_trace("job.json")
    figures = torch.cuda.memory_stats()
    print(json.dumps([figures[f"{kind}_bytes.all.peak"] for kind in ("requested", "allocated")]))
"""


@needs_torch
@pytest.mark.parametrize("expandable", [False, True])
def test_peaks_are_pytorchs_own_to_the_byte(expandable, tmp_path):
    write(tmp_path, {"job.py": JOB})
    ran = python("job.py", cwd=tmp_path, PYTORCH_ALLOC_CONF=f"expandable_segments:{expandable}")
    peaks = json.loads(output(ran))
    for file, peak in zip(("job.pickle", "job.json"), peaks, strict=True):
        report = json.loads(output(python("-m", "millpond", "report", "--json", tmp_path / file)))
        assert report["peak"]["live_bytes"] == peak, file
        kinds = {row["name"] for row in report["peak"]["by_category"]}
        assert {"optimizer state", "activations"} <= kinds, file
