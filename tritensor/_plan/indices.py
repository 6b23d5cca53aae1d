"""The numbers with which a kernel turns a flat index into offsets, with no division instruction.

`kernels/indices.py` is the other half.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from tritensor._plan.walk import Axis, Walk

# Masked lanes of the last block count past the end, and must not wrap around to pass their mask.
_HEADROOM = 2**20


class Indexer(NamedTuple):
    bits: int

    def divisor(self, size: int) -> tuple[int, int, int]:
        """(size, magic, shift), with `n // size == mulhi(2 * n, magic) >> shift` for every signed `n >= 0`."""
        shift = (size - 1).bit_length()
        magic = -(-(1 << (self.bits - 1 + shift)) // size)
        return size, self._signed(magic), shift

    def locator(self, axes: Sequence[Axis]) -> tuple[tuple[int, ...], ...]:
        """For each axis: the divisor that carries into it, and what one carry adds to each offset.

        A carry steps this axis and rewinds the one before, so the kernel needs quotients and no remainders.
        """
        axes = axes or [Axis(1, 0, 0)]
        rows: list[tuple[int, ...]] = [(self._signed(axes[0].source), self._signed(axes[0].target))]
        for before, axis in pairwise(axes):
            source, target = axis.source - before.size * before.source, axis.target - before.size * before.target
            # Sizes here are 2 or more, so the doubling can come out of the shift.
            _, magic, shift = self.divisor(before.size)
            rows.append((self._signed(source), self._signed(target), magic, shift - 1))
        return tuple(rows)

    def _signed(self, number: int) -> int:
        """Kernels wrap around, so a term may overflow as long as the sum fits."""
        half = 1 << (self.bits - 1)
        return (number + half) % (2 * half) - half


def indexer_for(walk: Walk) -> Indexer:
    return Indexer(32 if max(walk.items, walk.span) < 2**31 - _HEADROOM else 64)
