"""Copies on the host: ways round what makes a plain `np.copyto` slow.

NumPy has one inner loop, along the target's fastest axis. It is slow when that axis is short, when
it strides across the source, when it runs backwards over narrow items, and in narrow float casts.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from math import prod

import numpy as np
from numpy.typing import NDArray

from tritensor._arrays.dtypes import NUMPY_DTYPES
from tritensor._layout.formats import is_dense
from tritensor._numpy.blocks import Array, block_shape, blocks, distinct, piece_bytes, pieces
from tritensor._numpy.casts import cast, numpy_casts_alike, resolve
from tritensor._numpy.threads import run_pieces
from tritensor._plan.elements import Element
from tritensor._plan.tasks import Copy
from tritensor._plan.walk import Axis, Walk

# Takes the target, then the source, then any terms.
Move = Callable[..., object]
Job = tuple[Move, tuple[Array, ...]]

# Below this, setting up any of the tricks costs more than it saves.
_FEW_ITEMS = 4096
_SHORT_AXIS = 8
_LONG_RUN_BYTES = 256


def run_moves(jobs: Iterable[Job]) -> None:
    """Makes every move, on several threads where that pays. No two may write the same item."""
    run_pieces(_run_batch, _batches(jobs))


def _batches(jobs: Iterable[Job]) -> Iterator[list[Job]]:
    """Cuts large jobs up and gathers small ones, so that each batch is worth a thread's turn."""
    batch, held = list[Job](), 0
    for move, arrays in jobs:
        target, source = arrays[:2]
        size = target.size * max(target.itemsize, source.itemsize)
        if target.size < _FEW_ITEMS or not size:
            # These are nearly all Python, and threads would only fight over the GIL.
            move(*arrays)
        elif size > piece_bytes():
            for piece in pieces(target, source):
                yield [(move, tuple([array[piece] for array in arrays]))]
        else:
            batch.append((move, arrays))
            held += size
            if 2 * held > piece_bytes():
                yield batch
                batch, held = [], 0
    if batch:
        yield batch


def _run_batch(batch: list[Job]) -> None:
    for move, arrays in batch:
        move(*arrays)


def move_for(walk: Walk, task: Copy) -> Move:
    """A copy on one thread, which is right for any box cut from the walk's arrays, at any alignment.

    Every move but `assign` needs `np.errstate(all="ignore")` around it, which `run_moves` gives.
    """
    axes, size = walk.axes, walk.item_bytes
    inner = axes[0]
    if task.work:
        move = partial(_apply_terms, walk.source.element, walk.target.element, task)
        return move if walk.items < _FEW_ITEMS else _in_blocks(axes, size, walk.source.element.size, move)
    same_bits = walk.source.element is walk.target.element
    if walk.items < _FEW_ITEMS:
        return assign if same_bits else partial(_convert, walk.source.element, walk.target.element)
    if not same_bits:
        return _in_blocks(axes, size, walk.source.element.size, _converter(walk.source.element, walk.target.element))
    if inner.source == inner.target == 1:
        if len(axes) == 1 or inner.size * size >= _LONG_RUN_BYTES:
            return assign
        return partial(_runs_as_items, _in_blocks(axes[1:], inner.size * size, size, assign))
    if (inner.source, inner.target) == (-1, 1) and size < 4 and inner.size * size >= 128:
        return partial(_blocked, block_shape(axes, size), _reverse_by_words)
    table = _arrangement(walk)
    if table is not None:
        return partial(_rearrange, table)
    return _in_blocks(axes, size, size, assign)


def _in_blocks(axes: tuple[Axis, ...], item_bytes: int, source_bytes: int, move: Move) -> Move:
    inner = axes[0]
    jump = abs(inner.source) * source_bytes
    transposes = any(abs(axis.source) == 1 for axis in axes[1:])
    if len(axes) > 1 and inner.size <= _SHORT_AXIS < axes[1].size:
        move = partial(_by_last_index, move)
    elif transposes and jump and (jump % 256 == 0 or jump >= 16384):
        # Slowest in the source first; a broadcast counts as slowest.
        order = sorted(range(len(axes)), key=lambda dim: -abs(axes[-1 - dim].source or 2**63))
        move = partial(_staged, order, move)
    return partial(_blocked, block_shape(axes, item_bytes), move)


def _blocked(extents: tuple[int, ...], move: Move, *arrays: Array) -> None:
    for block in blocks(arrays[0].shape, extents):
        move(*[array[block] for array in arrays])


def assign(target: Array, source: Array) -> None:
    target[...] = source


def _by_last_index(move: Move, *arrays: Array) -> None:
    """Loops over a short last axis here, which gives NumPy the long one before it."""
    for index in range(arrays[0].shape[-1]):
        move(*[array[..., index] for array in arrays])


def _staged(order: list[int], move: Move, target: Array, source: Array, *terms: Array) -> None:
    """Transposes from a padded copy. Rows far apart evict each other from the cache, above all at a power of two."""
    rows = source.transpose(order)
    length = rows.shape[-1]
    # An odd number of cache lines from row to row.
    line = max(64 // rows.itemsize, 1)
    pitch = ((length + line - 1) // line | 1) * line if length >= line else length
    copy = np.empty((*rows.shape[:-1], pitch), rows.dtype)[..., :length]
    copy[...] = rows
    move(target, copy.transpose(np.argsort(order)), *terms)


def _runs_as_items(move: Move, target: Array, source: Array) -> None:
    """A short contiguous run is moved faster as one opaque item."""
    if target.size:
        run = f"V{target.shape[-1] * target.itemsize}"
        move(target.view(run)[..., 0], source.view(run)[..., 0])


def _reverse_by_words(target: Array, source: Array) -> None:
    """Reads 8 bytes at a time in the other byte order. For 2-byte items, a second pass swaps each one back."""
    whole = target.shape[-1] - target.shape[-1] % (8 // target.itemsize)
    words = source[..., :whole][..., ::-1].view(np.dtype(np.uint64).newbyteorder())[..., ::-1]
    if target.itemsize == 1:
        target[..., :whole].view(np.uint64)[...] = words
    else:
        target[..., :whole] = words.astype(np.uint64, order="C").view(target.dtype.newbyteorder())
    target[..., whole:] = source[..., whole:]


def _arrangement(walk: Walk) -> NDArray[np.intp] | None:
    """Where each item comes from, if the walk is a row of small dense blocks, each rearranged within itself."""
    *inner, last = walk.axes
    count = prod(axis.size for axis in inner)
    if not inner or inner[0].size > 32 or count > 1024 or (last.source, last.target) != (count, count):
        return None
    sizes, sources, targets, _ = zip(*reversed(inner), strict=True)
    if not (is_dense(sizes, sources) and is_dense(sizes, targets)):
        return None
    offsets: NDArray[np.intp] = np.tensordot(sources, np.indices(sizes), 1).ravel()
    offsets -= offsets.min()
    return offsets


def _rearrange(table: NDArray[np.intp], target: Array, source: Array) -> None:
    if prod(target.shape[1:]) != len(table):
        return assign(target, source)
    forwards = np.flip(source, tuple(dim for dim, stride in enumerate(source.strides) if stride < 0))
    by_address = forwards.transpose(np.argsort(forwards.strides)[::-1])
    # Any mode but the default lets NumPy write straight into `out`.
    by_address.reshape(-1, len(table)).take(table, 1, target.reshape(-1, len(table)), "wrap")


def _converter(source: Element, target: Element) -> Move:
    plain = source is source.plain and target is target.plain
    narrow_float = any(side.kind == "float" and side.size < 4 for side in (source, target))
    if source.size <= 2 and narrow_float and not (plain and (source.name, target.name) == ("bfloat16", "float32")):
        return partial(_look_up, source, target)
    return assign if plain and numpy_casts_alike(source, target) else partial(_convert, source, target)


def _convert(source_element: Element, target_element: Element, target: Array, source: Array) -> None:
    target[...] = resolve(cast(resolve(source, source_element), source_element, target_element), target_element)


def _apply_terms(
    source_element: Element, target_element: Element, task: Copy, target: Array, source: Array, *terms: Array
) -> None:
    work = task.work or source_element
    values = np.empty(target.shape, NUMPY_DTYPES[work.name])
    _converter(source_element, work)(values, source)
    for term, given in zip(task.terms, terms, strict=True):
        element = term.element or work
        operation = np.multiply if term is task.scale else np.add
        operation(values, cast(resolve(distinct(given), element), element, work), out=values)
    _converter(work, target_element)(target, values)


def _look_up(source_element: Element, target_element: Element, target: Array, source: Array) -> None:
    _every_value(source_element, target_element).take(source.view(f"u{source.itemsize}"), out=target, mode="wrap")


@lru_cache(32)
def _every_value(source: Element, target: Element) -> Array:
    values = np.arange(256**source.size, dtype=f"u{source.size}").view(NUMPY_DTYPES[source.name])
    table = np.empty(values.shape, NUMPY_DTYPES[target.name])
    _convert(source, target, table, values)
    return table
