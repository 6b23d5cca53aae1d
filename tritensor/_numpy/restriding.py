"""Copying bits between two layouts, with ways round what makes a plain `np.copyto` slow.

NumPy has one inner loop, along the target's fastest axis. Unless both sides are contiguous it moves an item a cycle
or so, whatever the item's size, and each start of it costs as much as 20 items. So the aim is always the same: wide
items, a long loop, and a source that is in the cache.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import inf, prod

import numpy as np

from tritensor._layout.layout import Ints
from tritensor._numpy.blocks import Array, in_blocks
from tritensor._plan.forms import CACHE_SIZE
from tritensor._plan.walk import Axis, merged

# Takes the target, then the source.
Method = Callable[[Array, Array], object]

LONG_RUN_BYTES = 256
_CACHE_LINE_BYTES = 64
_CACHE_SETS = 64
_CACHED_LINES = 1024
# A loop of up to this many items spends most of its time on starting.
_SHORT_LOOP = 8
# A loop over this many cache lines finds them all in the L1 cache on its next pass.
_TILE_ITEMS = 128


def assign(target: Array, source: Array) -> None:
    target[...] = source


def restride(target: Array, source: Array) -> None:
    """`target[...] = source`, for arrays of one dtype. The target's dims should run from slowest to fastest."""
    shape, method = _method_for(target.shape, target.strides, source.strides, target.itemsize)
    method(target.reshape(shape), source.reshape(shape))


def packed(block: Array) -> Array:
    """The block itself if its rows are long and contiguous, and else a contiguous copy."""
    if block.flags.c_contiguous or (block.strides[-1] == block.itemsize and block.shape[-1] >= LONG_RUN_BYTES):
        return block
    copy = np.empty(block.shape, block.dtype)
    restride(copy, block)
    return copy


def forwards(array: Array) -> tuple[slice, ...]:
    """The index that turns round each dim whose stride is negative."""
    return tuple([slice(None, None, -1 if stride < 0 else 1) for stride in array.strides])


@lru_cache(CACHE_SIZE)
def _method_for(shape: Ints, target_strides: Ints, source_strides: Ints, item_bytes: int) -> tuple[Ints, Method]:
    """With the shape that it wants, in which neighbouring dims are merged. Here strides count bytes."""
    axes = merged(map(Axis, shape[::-1], source_strides[::-1], target_strides[::-1]))
    if not axes or 0 in shape:
        return shape, assign
    return tuple(axis.size for axis in reversed(axes)), _choose(axes, item_bytes)


def _choose(axes: Sequence[Axis], item_bytes: int) -> Method:
    inner, *outer = axes
    run_bytes, words = inner.size * item_bytes, item_bytes in (1, 2, 4, 8)
    if inner.source == inner.target == item_bytes:
        if not outer or run_bytes >= LONG_RUN_BYTES:
            return assign
        # An item of an odd size goes through `memmove`, which takes as long as 8 words.
        if inner.size > 5 or run_bytes in (2, 4, 8, 16) or outer[0].size < _TILE_ITEMS // 4:
            return _runs_as_items
    if -inner.source == inner.target == item_bytes < 3 and run_bytes >= 48:
        return _reverse_by_words if item_bytes == 1 else partial(in_blocks, item_bytes, _reverse_by_words)
    loop, method = 0, assign
    if inner.size <= _SHORT_LOOP and outer:
        # The first axis that is long enough, or else the longest.
        loop = max(range(len(axes)), key=lambda k: min(axes[k].size, _TILE_ITEMS // 4))
        if axes[loop].size < 3 * inner.size:
            loop = 0
        elif loop == 1:
            method = _by_last_index
        elif words:
            method = partial(_along, len(axes) - 1 - loop)
    if words and _evicts_itself(axes, loop):
        # Small blocks keep the loop to 512 lines, which is all that an L1 cache may hold.
        return partial(in_blocks, max(2 * item_bytes, 4), partial(_staged, len(axes) - 1 - loop, method))
    # The source's fastest axis comes back to each line that the axes inside it have read.
    fastest = min(range(len(axes)), key=lambda k: abs(axes[k].source) or inf)
    if method is assign and prod(axis.size for axis in axes[:fastest]) <= _CACHED_LINES:
        return assign
    return partial(in_blocks, 2 * item_bytes, method)


def _evicts_itself(axes: Sequence[Axis], loop: int) -> bool:
    """Whether the loop reads lines that its next pass needs again, and crowds them into a few sets of the cache.

    Addresses 4096 bytes apart share a set, so a stride of 1024 uses 4 of the 64, and one of 4099 hardly more.
    """
    size, jump = axes[loop].size, abs(axes[loop].source)
    comes_back = any(0 < abs(axis.source) < _CACHE_LINE_BYTES for axis in axes[loop + 1 :])
    if not comes_back or size <= 32 or jump < _CACHE_LINE_BYTES:
        return False
    return len({step * jump // _CACHE_LINE_BYTES % _CACHE_SETS for step in range(_CACHE_SETS)}) <= _CACHE_SETS // 4


def _runs_as_items(target: Array, source: Array) -> None:
    """A short contiguous run is moved faster as one item."""
    size = target.shape[-1] * target.itemsize
    run = {2: "u2", 4: "u4", 8: "u8", 16: "c16"}.get(size, f"V{size}")
    restride(target.view(run)[..., 0], source.view(run)[..., 0])


def _reverse_by_words(target: Array, source: Array) -> None:
    """Reads 8 bytes at a time in the other byte order. For 2-byte items, a second pass swaps each one back."""
    whole = target.shape[-1] - target.shape[-1] % (8 // target.itemsize)
    words = source[..., :whole][..., ::-1].view(np.dtype(np.uint64).newbyteorder())[..., ::-1]
    if target.itemsize == 1:
        target[..., :whole].view(np.uint64)[...] = words
    else:
        swapped = words.astype(np.uint64, order="C").view(np.dtype(np.uint16).newbyteorder())
        target[..., :whole].view(np.uint16)[...] = swapped
    if whole < target.shape[-1]:
        restride(target[..., whole:], source[..., whole:])


def _by_last_index(target: Array, source: Array) -> None:
    """Loops over a short last dim here, which gives NumPy the long one before it."""
    for index in range(target.shape[-1]):
        target[..., index] = source[..., index]


def _along(dim: int, target: Array, source: Array) -> None:
    """Makes `dim` the inner loop, a tile at a time. An assignment sorts its loops, but a ufunc takes an order."""
    size, word = target.shape[dim], f"u{target.itemsize}"
    whole = size - size % _TILE_ITEMS
    for start, stop in ((0, whole), (whole, size)):
        if start < stop:
            tiled = *target.shape[:dim], -1, min(stop - start, _TILE_ITEMS), *target.shape[dim + 1 :]
            order = [*range(dim + 1), *range(dim + 2, len(tiled)), dim + 1]
            cut = *[slice(None)] * dim, slice(start, stop)
            out, words = (side[cut].view(word).reshape(tiled).transpose(order) for side in (target, source))
            np.positive(words, out=out, order="C")


def _staged(dim: int, method: Method, target: Array, source: Array) -> None:
    """Transposes from a copy of the source, in which the steps of `dim` are an odd number of cache lines apart.

    The copy reads memory in order, and its rows fall in different sets of the cache.
    """
    # Slowest in the source first, and a broadcast counts as slowest.
    order = sorted(range(source.ndim), key=lambda each: -abs(source.strides[each] or inf))
    source = source.transpose(order)
    place, turn = order.index(dim) + 1, forwards(source)
    row_bytes = prod(source.shape[place:]) * source.itemsize
    pitch = (-(-row_bytes // _CACHE_LINE_BYTES) | 1) * _CACHE_LINE_BYTES if row_bytes > _CACHE_LINE_BYTES else row_bytes
    rows = np.empty((*source.shape[:place], pitch), np.uint8)[..., :row_bytes]
    copy = rows.view(source.dtype).reshape(source.shape)
    restride(copy, source[turn])
    method(target, copy[turn].transpose(np.argsort(order)))
