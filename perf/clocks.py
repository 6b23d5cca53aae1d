"""Timing one call, on the host or on a GPU."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median, quantiles
from typing import Any, NamedTuple

from tritensor._arrays.devices import before_read_back

Call = Callable[[], object]
# Runs a call so many times, and gives the seconds that each took.
Clock = Callable[[Call, int], list[float]]

_SECONDS_A_ROUND = 0.04
_MOST_REPEATS = 30
_FLUSH_BYTES = 256 * 2**20
# One write empties the L2 cache. By estimate, three keep an H100 busy for 250 µs, more than any call's host time.
_FLUSHES = 3


class Timing(NamedTuple):
    seconds: float  # the median
    spread: float  # the interquartile range, over the median

    @property
    def noise(self) -> float:
        """The interquartile range, in seconds."""
        return self.seconds * self.spread


def time_calls(calls: Sequence[Call], clock: Clock, rounds: int = 3) -> list[Timing]:
    """In rounds, so that a drift in the machine's speed falls on every call alike."""
    repeats = [min(max(int(_SECONDS_A_ROUND / max(clock(call, 1)[0], 1e-9)), 2), _MOST_REPEATS) for call in calls]
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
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


@dataclass(frozen=True)
class GpuClocks:
    """The two clocks of a call on the current GPU."""

    cuda: Any  # torch.cuda
    flush: Any  # a tensor that is larger than the L2 cache

    @classmethod
    def on(cls, torch: Any, device: str) -> "GpuClocks":
        return cls(torch.cuda, torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device))

    def device(self, call: Call, repeats: int, with_host: bool = False) -> list[float]:
        """From before a call's first kernel to after its last, so the read-back of an answer does not count.

        The host prepares the call while the GPU empties its cache, unless `with_host` makes it wait.
        """
        events = [self._events_round(call, with_host) for _ in range(repeats)]
        self.cuda.synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in events]

    def host(self, call: Call, repeats: int) -> list[float]:
        """How long the call holds the host: until a move is launched, or until a comparison's answer is back."""
        seconds = []
        for _ in range(repeats):
            self.flush.zero_()
            self.cuda.synchronize()
            seconds += wall_clock(call, 1)
        return seconds

    def _events_round(self, call: Call, with_host: bool) -> tuple[Any, Any]:
        start, end, read_backs = self.cuda.Event(enable_timing=True), self.cuda.Event(enable_timing=True), []
        token = before_read_back.set(lambda: read_backs.append(end.record()))
        try:
            for _ in range(_FLUSHES):
                self.flush.zero_()
            if with_host:
                self.cuda.synchronize()
            start.record()
            call()
            if not read_backs:
                end.record()
        finally:
            before_read_back.reset(token)
        return start, end
