"""Measures two processes on one GPU, beside PyTorch's allocators, and prints tables.

It needs PyTorch and the installed package. Exits with 1 if a row failed on millpond.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from importlib import import_module
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.multiprocessing

MODES = {
    "millpond": {"MILLPOND_CONF": ""},
    "millpond, chunks": {"MILLPOND_CONF": "backend:chunks"},
    "PyTorch": {},
    "PyTorch, expandable": {"PYTORCH_ALLOC_CONF": "expandable_segments:True"},
}
# A decoder of 1.2 billion parameters.
WIDTH, INNER, KEYS, WORDS, LAYERS = 2048, 5632, 512, 32000, 24
LAYER = [
    *[(WIDTH, WIDTH), (KEYS, WIDTH), (KEYS, WIDTH), (WIDTH, WIDTH)],
    *[(INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER), (WIDTH,), (WIDTH,)],
]
SHAPES = [(WORDS, WIDTH), *LAYER * LAYERS, (WIDTH,), (WORDS, WIDTH)]
HAND_OVERS = 6
TURNS, TURN_SHARE, TURN_BLOCK_BYTES = 2, 0.76, 1 << 30
RELEASE_SECONDS, PAUSE_SECONDS = 0.5, 1.0
TIMEOUT_SECONDS = 60

Role = Callable[[Connection], Any]


def send_weights(peer: Connection) -> list[float]:
    """Seconds until the receiver has read a value of every tensor. It drops them each time."""
    weights = [torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in SHAPES]
    seconds = []
    for turn in range(HAND_OVERS):
        peer.recv()
        for index, each in enumerate(weights):
            each.fill_((index + turn) % 251)
        torch.cuda.synchronize()
        start = time.perf_counter()
        peer.send(weights)
        peer.recv()
        seconds.append(time.perf_counter() - start)
    peer.recv()
    return seconds


def receive_weights(peer: Connection) -> None:
    def last_values(tensors: list[torch.Tensor]) -> list[float]:
        return list(torch.stack([each.view(-1)[-1] for each in tensors]).tolist())

    # Loads the kernels.
    last_values([torch.ones(2, dtype=torch.bfloat16, device="cuda") for _ in SHAPES])
    for turn in range(HAND_OVERS):
        peer.send("ready")
        weights = peer.recv()
        seen = last_values(weights)
        peer.send("arrived")
        right = [(index + turn) % 251 for index in range(len(SHAPES))]
        if seen != right or not all((w == r).all() for w, r in zip(weights, right, strict=True)):
            raise ArithmeticError("a weight has changed")
        del weights
        torch.cuda.synchronize()
    peer.send("done")


def fill_the_card() -> float:
    count = int(TURN_SHARE * torch.cuda.get_device_properties(0).total_memory / TURN_BLOCK_BYTES)
    blocks = [torch.ones(TURN_BLOCK_BYTES, dtype=torch.uint8, device="cuda") for _ in range(count)]
    if sum(int(each[-1]) for each in blocks) != count:
        raise ArithmeticError("a block has changed")
    return count * TURN_BLOCK_BYTES / 2**30


def take_turns(peer: Connection) -> float:
    """Neither process gives anything back by itself."""
    for _ in range(TURNS):
        peer.recv()
        size = fill_the_card()
        time.sleep(PAUSE_SECONDS)
        peer.send("yours")
    return size


def take_turns_second(peer: Connection) -> None:
    peer.send("yours")
    take_turns(peer)


def take_turns_first(peer: Connection) -> float:
    size = take_turns(peer)
    peer.recv()
    return size


def play(role: Role, variables: dict[str, str], peer: Connection, report: Connection) -> None:
    os.environ.update(variables)
    try:
        if "MILLPOND_CONF" in variables:
            import_module("millpond").install()
        elif "PYTORCH_ALLOC_CONF" in variables:
            torch._C._accelerator_setAllocatorSettings(variables["PYTORCH_ALLOC_CONF"])
        torch.ones(1, device="cuda")
        report.send((role(peer), None))
    except Exception as error:
        report.send((None, f"{type(error).__name__}: {str(error).splitlines()[0][:90]}"))
    # Until both have reported.
    time.sleep(TIMEOUT_SECONDS)


def run_pair(first: Role, second: Role, variables: dict[str, str]) -> tuple[Any, str | None]:
    """The result of the first, or else the error of either."""
    context = torch.multiprocessing.get_context("fork")
    reports, processes = [], []
    for role, end in zip((first, second), context.Pipe(), strict=True):
        report, theirs = context.Pipe()
        reports.append(report)
        processes.append(context.Process(target=play, args=(role, variables, end, theirs)))
        processes[-1].start()
    try:
        results: dict[Any, Any] = {}
        while waiting := [each for each in reports if each not in results]:
            ready: Any = wait(waiting, TIMEOUT_SECONDS)
            if not ready:
                return None, "timed out"
            results[ready[0]], error = ready[0].recv()
            if error is not None:
                return None, error
        return results[reports[0]], None
    finally:
        for each in processes:
            each.kill()
            each.join()


def hand_over_table() -> bool:
    print("| Handing over the weights | First, ms | Again, median ms |\n| --- | --- | --- |")
    has_passed = True
    for mode, variables in MODES.items():
        seconds, error = run_pair(send_weights, receive_weights, variables)
        has_passed &= error is None or "MILLPOND_CONF" not in variables
        cells = error or f"{seconds[0] * 1e3:.0f} | {statistics.median(seconds[1:]) * 1e3:.0f}"
        print(f"| {mode} | {cells} |", flush=True)
    return has_passed


def turns_table() -> bool:
    print("\n| Taking turns | Outcome |\n| --- | --- |")
    releasing = {"MILLPOND_CONF": f"release_after:{RELEASE_SECONDS}s"}
    errors = []
    for mode, variables in {"millpond, release_after": releasing, "PyTorch": {}}.items():
        size, error = run_pair(take_turns_first, take_turns_second, variables)
        print(f"| {mode} | {error or f'both finish, at {size:.0f} GiB'} |", flush=True)
        errors.append(error)
    return errors[0] is None


def main() -> int:
    rows = {"weights": hand_over_table, "turns": turns_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=rows, default=list(rows), help="default: all")
    outcomes = [rows[name]() for name in parser.parse_args().rows]
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
