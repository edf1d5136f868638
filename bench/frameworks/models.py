"""The networks that the workloads run."""

import torch
from torch import Tensor, nn
from torch.nn import functional

# One layer's keys and values so far, or nothing before the prompt.
Cache = list[Tensor]


class DecoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.projections = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(3))
        self.output = nn.Linear(width, width, bias=False)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def attend(self, x: Tensor, cache: Cache | None) -> Tensor:
        query, key, value = (
            projection(x).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for projection in self.projections
        )
        if cache:
            key, value = torch.cat([cache[0], key], 2), torch.cat([cache[1], value], 2)
        if cache is not None:
            cache[:] = key, value
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=x.size(1) > 1)
        return self.output(mixed.transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        x = x + self.attend(self.attention_norm(x), cache)
        return x + self.feed_forward(x)


class Decoder(nn.Module):
    """A transformer with tied embeddings. Given caches, it scores the last position only."""

    def __init__(self, vocabulary: int, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(1024, width)
        self.layers = nn.ModuleList(DecoderLayer(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        nn.init.normal_(self.positions.weight, std=0.02)

    def forward(self, tokens: Tensor, caches: list[Cache] | None = None) -> Tensor:
        start = caches[0][0].size(2) if caches and caches[0] else 0
        positions = torch.arange(start, start + tokens.size(1), device=tokens.device)
        x = self.tokens(tokens) + self.positions(positions)
        for index, layer in enumerate(self.layers):
            x = layer(x, caches[index] if caches else None)
        return functional.linear(self.norm(x[:, -1:] if caches else x), self.tokens.weight)


def perceptron(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, outputs),
    )


class MessageLayer(nn.Module):
    """Computes a message on each edge from both its ends, and sums them at each node."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.message = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU())
        self.update = perceptron(2 * width, width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        source, target = edges
        ends = torch.cat([x.index_select(0, source), x.index_select(0, target)], 1)
        received = torch.zeros_like(x).index_add_(0, target, self.message(ends))
        return self.norm(x + self.update(torch.cat([x, received], 1)))


class GraphNetwork(nn.Module):
    def __init__(self, features: int, width: int, depth: int, classes: int) -> None:
        super().__init__()
        self.encode = nn.Linear(features, width)
        self.layers = nn.ModuleList(MessageLayer(width) for _ in range(depth))
        self.classify = nn.Linear(width, classes)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        x = self.encode(x)
        for layer in self.layers:
            x = layer(x, edges)
        return self.classify(x)
