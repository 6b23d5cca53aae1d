"""Cutting a walk into blocks that stay in the cache, which also bounds every temporary."""

from collections.abc import Iterator
from itertools import product
from math import isqrt

from tritensor._plan.walk import Walk

BLOCK_BYTES = 256 * 1024


def blocks(walk: Walk) -> Iterator[tuple[slice, ...]]:
    """Slices of arrays whose dims are the walk's axes, slowest first."""
    extents = _extents(walk, BLOCK_BYTES // max(walk.item_bytes, 4))
    starts = (range(0, axis.size, extent) for axis, extent in zip(walk.axes[::-1], extents[::-1], strict=True))
    for corner in product(*starts):
        yield tuple(slice(start, start + extent) for start, extent in zip(corner, extents[::-1], strict=True))


def _extents(walk: Walk, budget: int) -> list[int]:
    """The source's fastest axes get a square's side of the budget, and the target's get the rest."""
    axes = walk.axes
    extents = [1] * len(axes)
    by_source = sorted((k for k, axis in enumerate(axes) if axis.source), key=lambda k: abs(axes[k].source))
    held = 1
    for order, limit in ((by_source, isqrt(budget)), (range(len(axes)), budget)):
        for k in order:
            others = held // extents[k]
            extents[k] = min(axes[k].size, max(limit // others, extents[k]))
            held = others * extents[k]
    return extents
