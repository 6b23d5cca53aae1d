"""Timing one call, on the host or on a GPU."""

import time
from collections.abc import Callable, Sequence
from statistics import median, quantiles
from typing import Any, NamedTuple

Call = Callable[[], object]
# Runs a call so many times, and gives the seconds that each took.
Clock = Callable[[Call, int], list[float]]

_ROUNDS = 3
_SECONDS_A_ROUND = 0.04
_MOST_REPEATS = 30


class Timing(NamedTuple):
    seconds: float  # the median
    spread: float  # the interquartile range, over the median


def time_calls(calls: Sequence[Call], clock: Clock) -> list[Timing]:
    """In rounds, so that a drift in the machine's speed falls on every call alike."""
    repeats = [min(max(int(_SECONDS_A_ROUND / max(clock(call, 1)[0], 1e-9)), 2), _MOST_REPEATS) for call in calls]
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(_ROUNDS):
        for call, count, taken in zip(calls, repeats, samples, strict=True):
            taken += clock(call, count)
    return [Timing(median(taken), (quantiles(taken)[2] - quantiles(taken)[0]) / median(taken)) for taken in samples]


def wall_clock(call: Call, repeats: int) -> list[float]:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return seconds


def device_clock(torch: Any, device: str) -> Clock:
    """Device events round each call, after a write that empties the L2 cache.

    The host prepares the call during that write, unless `with_host` makes it wait.
    """
    flush = torch.empty(256 * 2**20, dtype=torch.uint8, device=device)

    def clock(call: Call, repeats: int, with_host: bool = False) -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        for start, end in events:
            flush.zero_()
            if with_host:
                torch.cuda.synchronize()
            start.record()
            call()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in events]

    return clock
