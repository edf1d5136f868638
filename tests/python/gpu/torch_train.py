"""An ordinary training script for torchrun, which knows nothing of millpond.

Usage: torch_train.py BACKEND. Every rank uses the first GPU, and writes rank-N.json.
"""

import json
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

DEVICE = torch.device("cuda", 0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


def train(model, device, rank, ranks):
    """Each step's loss on this rank's share of the batch."""
    optimizer = torch.optim.SGD(model.parameters(), lr=2.0)
    batch = torch.randn(64, 512, generator=torch.Generator().manual_seed(2))
    share = batch.chunk(ranks)[rank].to(device)
    losses = []
    for _ in range(6):
        loss = model(share).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def with_ddp(model):
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)


def with_fsdp(model):
    policy = ModuleWrapPolicy({nn.Sequential})
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=DEVICE)


def with_fully_shard(model):
    # A mesh made from nothing would use NCCL, which refuses two ranks on one GPU.
    mesh = DeviceMesh.from_group(distributed.group.WORLD, DEVICE.type)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
        # Sums are what gloo is sure to have.
        module.set_force_sum_reduction_for_comms(True)
    return model


def fits(gib):
    """Every rank holds its tensor at once, so the limit must be each rank's own."""
    try:
        tensor = torch.empty(int(gib * 2**30), dtype=torch.uint8, device=DEVICE)
    except torch.OutOfMemoryError:
        tensor = None
    distributed.all_reduce(torch.zeros(1, device=DEVICE))
    return tensor is not None


def main():
    torch.cuda.set_device(DEVICE)
    distributed.init_process_group(sys.argv[1], timeout=timedelta(seconds=40))
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    losses = {}
    for name, wrap in (("ddp", with_ddp), ("fsdp", with_fsdp), ("fully_shard", with_fully_shard)):
        try:
            mean = train(wrap(Model().to(DEVICE)), DEVICE, rank, ranks).to(DEVICE) / ranks
            distributed.all_reduce(mean)
            losses[name] = mean.tolist()
        except Exception:
            losses[name] = traceback.format_exc()
        print(f"rank {rank}, {name}: {losses[name]}", flush=True)
    report = {
        "allocator": torch.cuda.get_allocator_backend(),
        "losses": losses,
        "reference": train(Model(), "cpu", 0, 1).tolist(),
        "fits": {gib: fits(gib) for gib in (0.75, 1.25)},
        "peak_reserved": torch.cuda.max_memory_reserved(),
    }
    Path(f"rank-{rank}.json").write_text(json.dumps(report))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
