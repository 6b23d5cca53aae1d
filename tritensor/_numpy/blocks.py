"""Cutting a walk into blocks that stay in the cache, which also bounds every temporary."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import isqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tritensor._plan.walk import Axis

# Its dims are a walk's axes, slowest first.
Array = NDArray[Any]
Block = tuple[slice, ...]

_BLOCK_BYTES = 512 * 1024
_BLOCKS_PER_PIECE = 2


def block_shape(axes: Sequence[Axis], item_bytes: int) -> tuple[int, ...]:
    """The extents of a block, slowest axis first."""
    sizes, strides = [axis.size for axis in reversed(axes)], [axis.source for axis in reversed(axes)]
    # Narrow items pass through temporaries of wider ones.
    return _extents(sizes, strides, _BLOCK_BYTES // max(item_bytes, 4))


def piece_bytes() -> int:
    return _BLOCKS_PER_PIECE * _BLOCK_BYTES


def pieces(target: Array, source: Array) -> Iterator[Block]:
    """The boxes that threads take in turn. Each holds several blocks."""
    items = piece_bytes() // max(target.itemsize, source.itemsize)
    return blocks(target.shape, _extents(target.shape, source.strides, items))


def _extents(shape: Sequence[int], source_strides: Sequence[int], items: int) -> tuple[int, ...]:
    """Of a box of up to this many items. The source's fastest dims get a square's side, and the target's the rest."""
    extents, held = [1] * len(shape), 1
    by_target = range(len(shape))[::-1]
    by_source = sorted((dim for dim in by_target if source_strides[dim]), key=lambda dim: abs(source_strides[dim]))
    for order, limit in ((by_source, isqrt(items)), (by_target, items)):
        for dim in order:
            others = held // extents[dim]
            extents[dim] = min(shape[dim], max(limit // others, extents[dim]))
            held = others * extents[dim]
    return tuple(extents)


def blocks(shape: Sequence[int], extents: Sequence[int]) -> Iterator[Block]:
    if not extents:
        yield ()
        return
    # The slowest axis is cut as we go, so that an early exit has paid for little.
    rest = [
        [slice(at, at + extent) for at in range(0, size, extent)]
        for size, extent in zip(shape[1:], extents[1:], strict=True)
    ]
    for start in range(0, shape[0], extents[0]):
        yield from product([slice(start, start + extents[0])], *rest)


def positions(shape: Sequence[int], block: Block, origin: int, steps: Sequence[int]) -> NDArray[np.int64]:
    """Each of a block's offsets on a track."""
    ranges = (
        np.arange(*cut.indices(size), dtype=np.int64) * step
        for size, cut, step in zip(shape, block, steps, strict=True)
    )
    return sum(np.ix_(*ranges), np.array(origin, np.int64))


def distinct(values: Array) -> Array:
    """A view with each broadcast dim cut to size 1."""
    return values[tuple(slice(None if stride else 1) for stride in values.strides)]
