"""What is measured: the modes, the parts, and each workload's sizes."""

from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

DEFAULT, EXPANDABLE, MILLPOND = "default", "expandable", "millpond"
# A second process in the default mode. How far it is from the first is noise.
CONTROL = "control"
PEERS = (DEFAULT, EXPANDABLE)
MODES = (*PEERS, MILLPOND, CONTROL)
PARTS = ("results", "memory", "time", "batch")
GIB = 1 << 30


@dataclass(frozen=True)
class Plan:
    batch: int
    # Steps for the digest, for the peaks (and the warm-up), in one timed turn, and to fit a limit.
    digest_steps: int
    memory_steps: int
    turn_steps: int
    trial_steps: int
    # The launch-bound model is there for its time: its memory is less than a few pages.
    is_large: bool = True
    # Three sets of the pipeline's caches don't fit one card.
    has_control: bool = True


PLANS = {
    "decoder": Plan(batch=16, digest_steps=4, memory_steps=48, turn_steps=3, trial_steps=8),
    "generation": Plan(batch=32, digest_steps=40, memory_steps=192, turn_steps=8, trial_steps=64),
    "graph": Plan(batch=48, digest_steps=3, memory_steps=48, turn_steps=3, trial_steps=8),
    "pipeline": Plan(
        batch=64, digest_steps=3, memory_steps=32, turn_steps=2, trial_steps=5, has_control=False
    ),
    "launch-bound": Plan(
        batch=8, digest_steps=8, memory_steps=64, turn_steps=1, trial_steps=0, is_large=False
    ),
}
