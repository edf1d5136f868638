"""Finds the largest batch that fits."""

from collections.abc import Callable


def largest(fits: Callable[[int], bool], guess: int) -> int:
    """A size that fits while the next does not; 0 if none fits."""
    low, high = 0, 2 * guess
    while fits(high):
        low, high = high, high + guess
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low
