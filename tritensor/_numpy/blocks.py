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


def block_shape(axes: Sequence[Axis], item_bytes: int) -> tuple[int, ...]:
    """Slowest axis first. The source's fastest axes get a square's side of the budget, and the target's the rest."""
    # Narrow items pass through temporaries of wider ones.
    budget = max(_BLOCK_BYTES // max(item_bytes, 4), 1)
    extents, held = [1] * len(axes), 1
    by_source = sorted((k for k, axis in enumerate(axes) if axis.source), key=lambda k: abs(axes[k].source))
    for order, limit in ((by_source, isqrt(budget)), (range(len(axes)), budget)):
        for k in order:
            others = held // extents[k]
            extents[k] = min(axes[k].size, max(limit // others, extents[k]))
            held = others * extents[k]
    return tuple(reversed(extents))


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
