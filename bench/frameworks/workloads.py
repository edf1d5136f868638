"""The workloads. Each is a seeded sequence of steps whose sizes vary, the same in every mode."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from frameworks.models import Cache, Decoder, GraphNetwork, perceptron

DEVICE = "cuda"
VOCABULARY = 32000


def mixed_precision() -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16)


class Workload(ABC):
    def __init__(self, batch: int) -> None:
        torch.manual_seed(1)
        self.sizes = random.Random(1)
        self.batch = batch
        # Told "cupy" or "torch" when the work passes to that framework.
        self.on_stage: Callable[[str], None] = lambda _: None
        with torch.device(DEVICE):
            self.model = self.build()

    @abstractmethod
    def build(self) -> nn.Module: ...

    @abstractmethod
    def step(self) -> Tensor:
        """Queues the next step, and returns its result."""


class Training(Workload):
    def __init__(self, batch: int) -> None:
        super().__init__(batch)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)

    def descend(self, loss: Tensor) -> Tensor:
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


class DecoderTraining(Training):
    """Batches are padded to their longest sequence, in multiples of 8."""

    vocabulary = VOCABULARY
    lengths = range(128, 513, 8)

    def build(self) -> nn.Module:
        return Decoder(self.vocabulary, width=1024, depth=8, heads=16)

    def step(self) -> Tensor:
        shape = self.batch, self.sizes.choice(self.lengths) + 1
        tokens = torch.randint(self.vocabulary, shape, device=DEVICE)
        with mixed_precision():
            loss = functional.cross_entropy(
                self.model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()
            )
        return self.descend(loss)


class LaunchBound(DecoderTraining):
    """So small that the GPU waits for the host, and every allocation's time counts."""

    vocabulary = 512
    lengths = range(16, 65, 8)

    def build(self) -> nn.Module:
        return Decoder(self.vocabulary, width=64, depth=4, heads=2)


class Generation(Workload):
    """A step yields one token for each sequence. Every 32nd starts on a new batch of prompts."""

    def __init__(self, batch: int) -> None:
        super().__init__(batch)
        self.steps = 0
        self.caches: list[Cache] = []

    def build(self) -> nn.Module:
        # Converting the weights afterwards would leave the allocators a cache of useless sizes.
        torch.set_default_dtype(torch.bfloat16)
        try:
            return Decoder(VOCABULARY, width=2048, depth=12, heads=16).eval()
        finally:
            torch.set_default_dtype(torch.float32)

    def step(self) -> Tensor:
        if self.steps % 32 == 0:
            self.caches = [[] for _ in self.model.layers]
            shape = self.batch, self.sizes.randint(256, 768)
            self.tokens = torch.randint(VOCABULARY, shape, device=DEVICE)
        self.steps += 1
        with torch.inference_mode():
            scores = self.model(self.tokens, self.caches)
            self.tokens = scores.argmax(2)
        return scores


class GraphTraining(Training):
    """A batch is that many random graphs, joined into one. Their size and degree vary."""

    def build(self) -> nn.Module:
        return GraphNetwork(features=64, width=128, depth=3, classes=16)

    def step(self) -> Tensor:
        nodes = self.sizes.randint(384, 1536)
        links = int(nodes * self.sizes.uniform(6, 12))
        first = nodes * torch.arange(self.batch, device=DEVICE).unsqueeze(1)
        edges = (first + torch.randint(nodes, (2, self.batch, links), device=DEVICE)).flatten(1)
        features = torch.randn(self.batch * nodes, 64, device=DEVICE)
        labels = torch.randint(16, (self.batch * nodes,), device=DEVICE)
        return self.descend(functional.cross_entropy(self.model(features, edges), labels))


class Pipeline(Training):
    """CuPy makes features of a table's rows, PyTorch trains on them, and CuPy ranks its scores.

    A batch is that many groups of rows. Arrays change hands by DLPack, with no copy.
    """

    def __init__(self, batch: int) -> None:
        import cupy

        super().__init__(batch)
        self.cupy = cupy
        table = torch.randn(65536, 256, device=DEVICE)
        projection = torch.randn(1024, 128, device=DEVICE) / 32
        self.labels = (table[:, 0] > 0).float()
        self.table, self.mean, self.deviation, self.projection = (
            cupy.from_dlpack(tensor) for tensor in (table, table.mean(0), table.std(0), projection)
        )

    def build(self) -> nn.Module:
        return perceptron(128, 1024, 1)

    def prepare(self, rows: Tensor) -> Tensor:
        cupy = self.cupy
        x = (self.table[cupy.from_dlpack(rows)] - self.mean) / self.deviation
        features = cupy.concatenate([x, x * x, cupy.sin(x), cupy.tanh(x)], axis=1)
        return torch.from_dlpack(features @ self.projection)

    def step(self) -> Tensor:
        count = self.batch * self.sizes.randint(2048, 8192)
        rows = torch.randint(len(self.labels), (count,), device=DEVICE)
        self.on_stage("cupy")
        features = self.prepare(rows)
        self.on_stage("torch")
        with mixed_precision():
            scores = self.model(features).squeeze(1).float()
        self.descend(functional.binary_cross_entropy_with_logits(scores, self.labels[rows]))
        self.on_stage("cupy")
        ranking = self.cupy.argsort(self.cupy.from_dlpack(scores.detach()))
        self.on_stage("torch")
        return scores.detach()[torch.from_dlpack(ranking)[-1024:]]


WORKLOADS: dict[str, Callable[[int], Workload]] = {
    "decoder": DecoderTraining,
    "generation": Generation,
    "graph": GraphTraining,
    "pipeline": Pipeline,
    "launch-bound": LaunchBound,
}
