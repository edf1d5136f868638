"""Writes the trace of an invented training job that leaks, and at last runs out of memory."""

import argparse
import random
import sys
from typing import TextIO

MIB = 1 << 20
COMPUTE, COPY = "0x0", "0x55d0c81f3a40"
CALLERS = "train_step (train.py:88) < main (train.py:141)"
LAYERS = 12


class Job:
    """Writes rows as the recorder does, with a pool that holds the peak in whole pages."""

    def __init__(self, output: TextIO) -> None:
        self.output = output
        self.random = random.Random(1)
        self.microseconds = (2 * 3600 + 58 * 60) * 10**6
        self.events = self.live = self.held = 0
        self.addresses = 0x7F0000000000
        output.write("Thread,Time,Action,Pointer,Size,Stream,Device,Scope,Site,Held\n")

    def row(self, action: str, pointer: str, size: int, stream: str, names: str) -> None:
        self.events += 1
        self.microseconds += 200 + size // 8000
        seconds, fraction = divmod(self.microseconds, 10**6)
        time = f"{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{fraction:06}"
        self.output.write(f"4711,{time},{action},{pointer},{size},{stream},0,{names},{self.held}\n")

    def allocate(
        self, size: int, scope: str, site: str, stream: str = COMPUTE
    ) -> tuple[str, int, str]:
        self.addresses += 512
        self.live += size
        self.held = max(self.held, -(-self.live * 103 // (100 * 32 * MIB)) * 32 * MIB)
        block = (hex(self.addresses), size, stream)
        self.row("allocate", *block, f'{scope},"{site} < {CALLERS}"')
        return block

    def free(self, *blocks: tuple[str, int, str]) -> None:
        for block in blocks:
            self.live -= block[1]
            self.row("free", *block, ",")

    def forward(self, tokens: int) -> list[tuple[str, int, str]]:
        scope = "train/step/forward"
        kept = []
        for _ in range(LAYERS):
            scores = self.allocate(tokens * 96_000, scope, "attention (model.py:61)")
            kept.append(self.allocate(tokens * 48_000, scope, "attention (model.py:64)"))
            self.free(scores, self.allocate(4096, scope, "norm (model.py:40)"))
            kept.append(self.allocate(tokens * 64_000, scope, "feed_forward (model.py:83)"))
        return kept

    def step(self, leak: int) -> None:
        tokens = self.random.randrange(3600, 4096)
        batch = self.allocate(tokens * 4096, "train/step/load", "to_device (data.py:27)", COPY)
        kept = self.forward(tokens)
        self.allocate(leak, "train/step/metrics", "remember_logits (metrics.py:19)")
        gradients = []
        while kept:
            gradients.append(
                self.allocate(48 * MIB, "train/step/backward", "backward (autograd.py:347)")
            )
            self.free(kept.pop())
        self.free(self.allocate(96 * MIB, "train/step/update", "update (optimiser.py:52)"))
        self.free(batch, *gradients)


def write_trace(output: TextIO, events: int) -> None:
    """Writes about `events` rows, over which the job leaks about 12 GiB."""
    job = Job(output)
    for _ in range(2 * LAYERS):
        job.allocate(48 * MIB, "load model", "build (model.py:22)")
        job.allocate(96 * MIB, "load model", "make_state (optimiser.py:30)")
    events_per_step = 10 * LAYERS + 2 * LAYERS + 5
    steps = max(events // events_per_step, 1)
    for _ in range(steps):
        job.step(12 * 1024 * MIB // steps)
    job.forward(4096)
    names = f'train/step/forward,"logits (model.py:97) < {CALLERS}"'
    job.row("allocate failure", "(nil)", 1000 * MIB, COMPUTE, names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events", type=int, help="about how many rows go to standard output")
    write_trace(sys.stdout, parser.parse_args().events)


if __name__ == "__main__":
    main()
