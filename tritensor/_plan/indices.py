"""The numbers with which a kernel turns a flat index into offsets, with no division instruction.

`kernels/lib/indices.py` is the other half.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from tritensor._layout.layout import Ints
from tritensor._plan.walk import Axis, Walk

# Masked lanes of the last block count past the end, and must not wrap around to pass their mask.
_HEADROOM = 2**20


class Indexer(NamedTuple):
    bits: int
    tracks: int = 0

    def divisor(self, size: int) -> tuple[int, int, int]:
        """(size, magic, shift), with `n // size == mulhi(2 * n, magic) >> shift` for every signed `n >= 0`."""
        shift = (size - 1).bit_length()
        magic = -(-(1 << (self.bits - 1 + shift)) // size)
        return size, self._signed(magic), shift

    def locator(self, axes: Sequence[Axis]) -> tuple[tuple[Any, ...], ...]:
        """For each axis: what one carry into it adds to each side, the divisor that carries, and the tracks' steps.

        A carry steps this axis and rewinds the one before, so the kernel needs quotients and no remainders.
        """
        axes = axes or [Axis(1, 0, 0, (0,) * self.tracks)]
        rows = [(self._signed(axes[0].source), self._signed(axes[0].target), *self.steps(axes[0].tracks))]
        for before, axis in pairwise(axes):
            source, target, *tracks = (a - before.size * b for a, b in zip(axis.strides, before.strides, strict=True))
            # Sizes here are 2 or more, so the doubling can come out of the shift.
            _, magic, shift = self.divisor(before.size)
            rows.append((self._signed(source), self._signed(target), magic, shift - 1, *self.steps(tracks)))
        return tuple(rows)

    def steps(self, strides: Sequence[int]) -> tuple[Ints, ...]:
        """(stride,) for each track, or () for one that stays put. The compiler sees which, and loads that one once."""
        return tuple((self._signed(stride),) if stride else () for stride in strides)

    def _signed(self, number: int) -> int:
        """Kernels wrap around, so a term may overflow as long as the sum fits."""
        half = 1 << (self.bits - 1)
        return (number + half) % (2 * half) - half


def indexer_for(walk: Walk) -> Indexer:
    return Indexer(32 if max(walk.items, walk.span) < 2**31 - _HEADROOM else 64, len(walk.tracks))
