"""Who is faster at one kind of call. Each call runs once, on one side, and a few of each side's are timed."""

from collections.abc import Hashable
from typing import Literal, NamedTuple

import numpy as np

from tritensor._accelerate.stopwatch import Stopwatch

Side = Literal["torch", "tritensor"]
TORCH: Side = "torch"
OURS: Side = "tritensor"

_FEWEST_SAMPLES, _MOST_SAMPLES = 3, 5
# The first call of a layout also allocates or plans. Where every call has new lengths, that is the usual cost.
_MOST_WARM_UPS = 2
# Our time as a share of torch's, from which on it is a tie.
_TIE = 0.95


class _Sample(NamedTuple):
    side: Side
    traffic: int


class Race:
    """The sizes in a kind differ, so times are compared by the byte. Any thread may use it, with no lock."""

    def __init__(self) -> None:
        self.winner: Side | None = None
        self._turn = 0
        self._warm: dict[Side, set[Hashable]] = {TORCH: set(), OURS: set()}
        self._timed: list[_Sample] = []
        self._unread: dict[Stopwatch, _Sample] = {}
        self._rates: dict[Side, list[float]] = {TORCH: [], OURS: []}  # seconds a byte

    def next_side(self) -> Side | None:
        """None once enough calls have been timed, though the GPU has not yet run them."""
        # ABBA BAAB...: in plain turns, two lines of a step that share the kind would each get one side for good.
        in_turn = (OURS, TORCH) if self._turn.bit_count() % 2 else (TORCH, OURS)
        self._turn += 1
        for side in in_turn:
            if sum(sample.side == side for sample in self._timed) < _MOST_SAMPLES:
                return side
        return None

    def note(self, side: Side, layout: Hashable, traffic: int, watch: Stopwatch) -> None:
        """Of a call that has been made, and that compiled nothing."""
        warm = self._warm[side]
        if layout not in warm and len(warm) < _MOST_WARM_UPS:
            warm.add(layout)
        else:
            sample = self._unread[watch] = _Sample(side, traffic)
            self._timed.append(sample)

    def read(self) -> None:
        """Takes the times that are ready, and names the winner once they suffice."""
        for watch in list(self._unread):
            if (seconds := watch.seconds()) is not None and (sample := self._unread.pop(watch, None)):
                self._rates[sample.side].append(seconds / sample.traffic)
        self.winner = self.winner or _winner(sorted(self._rates[TORCH]), sorted(self._rates[OURS]))

    def seconds(self, side: Side, traffic: float | None = None) -> float | None:
        """For these bytes, or for a typical call. None before the side has a time."""
        if not self._rates[side]:
            return None
        if traffic is None:
            traffic = float(np.median([sample.traffic for sample in self._timed]))
        return float(np.median(self._rates[side])) * traffic


def _winner(torchs: list[float], ours: list[float]) -> Side | None:
    """Both are in order, fastest first. No single sample can turn the answer."""
    count = min(len(torchs), len(ours))
    if count >= _MOST_SAMPLES:
        # Our median against torch's second best, so that where the two mingle torch keeps the kind.
        return OURS if ours[len(ours) // 2] < _TIE * torchs[1] else TORCH
    if count >= _FEWEST_SAMPLES and ours[-1] < _TIE * torchs[0]:
        return OURS
    if count >= _FEWEST_SAMPLES and ours[0] >= _TIE * torchs[-1]:
        return TORCH
    return None
