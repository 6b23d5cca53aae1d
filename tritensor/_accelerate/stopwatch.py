"""Timing work where it runs, with no wait."""

from time import perf_counter

import torch


class HostWatch:
    def start(self) -> None:
        self._start = perf_counter()

    def stop(self) -> None:
        self._end = perf_counter()

    def seconds(self) -> float | None:
        return self._end - self._start


class GpuWatch:
    """Two events on the current stream. It must not be used, or read, while a graph is being captured.

    A busy GPU reaches the first event once the work before it is done, so the host's time is hidden. An idle one
    reaches it at once, so the time that the host then takes to launch counts.
    """

    def __init__(self, gpu: int) -> None:
        self._stream = torch.cuda.current_stream(gpu)
        self._start, self._end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def start(self) -> None:
        self._start.record(self._stream)

    def stop(self) -> None:
        self._end.record(self._stream)

    def seconds(self) -> float | None:
        """None until the GPU has got that far."""
        return self._start.elapsed_time(self._end) / 1000 if self._end.query() else None


Stopwatch = HostWatch | GpuWatch


def stopwatch_for(gpu: int | None) -> Stopwatch:
    return HostWatch() if gpu is None else GpuWatch(gpu)
