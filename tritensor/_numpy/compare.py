"""How far apart two arrays are, on the host. This is the definition; `kernels/compare.py` has the same steps."""

import numpy as np

from tritensor._numpy.blocks import Array, block_shape, blocks, positions
from tritensor._numpy.casts import cast, resolve
from tritensor._plan.elements import Element
from tritensor._plan.tasks import Compare
from tritensor._plan.walk import Walk


def add_differences(
    walk: Walk, task: Compare, actual: Array, expected: Array, totals: Array, rtol: float, atol: float
) -> None:
    elements, steps = (walk.source.element, walk.target.element), [axis.tracks[0] for axis in reversed(walk.axes)]
    largest = totals[2:].view(np.float64)
    # There are several temporaries, and all should stay in the cache.
    for block in blocks(actual.shape, block_shape(walk.axes, 2 * max(walk.item_bytes, task.work.size))):
        sides = resolve(actual[block], elements[0]), resolve(expected[block], elements[1])
        same, distance, size = (_of_integers if task.integers else _of_floats)(sides, elements, task)
        if same.all():
            continue
        close = same | (distance <= distance.dtype.type(atol) + distance.dtype.type(rtol) * size)
        largest[:] = np.fmax(largest, [np.fmax.reduce(errors, None) for errors in (distance, distance / size)])
        if not close.all():
            first = positions(actual.shape, block, walk.origins[0], steps)[~close].min()
            totals[:2] = int(totals[0]) + close.size - int(np.count_nonzero(close)), max(totals[1], ~np.uint64(first))


def _of_floats(sides: tuple[Array, ...], elements: tuple[Element, ...], task: Compare) -> tuple[Array, Array, Array]:
    """Where the two are the same; their distance, which is NaN unless both are finite; and the second one's size."""
    work = task.complex_work if any(element.kind == "complex" for element in elements) else task.work
    first, second = (cast(side, element, work) for side, element in zip(sides, elements, strict=True))
    same = first == second
    if task.equal_nan:
        same |= np.isnan(first) & np.isnan(second)
    distance = _length(first - second)
    if not np.isfinite(distance.max()):
        distance[~(np.isfinite(first) & np.isfinite(second))] = np.nan
    return same, distance, _length(second)


def _of_integers(sides: tuple[Array, ...], elements: tuple[Element, ...], task: Compare) -> tuple[Array, Array, Array]:
    first, second = (side.view(np.uint8) != 0 if side.dtype == np.bool_ else side for side in sides)
    left, right = _halves(first), _halves(second)
    # Both differences are exact, so only their sum rounds, and never to zero.
    distance = np.abs((left[0] - right[0]) * 2.0**32 + (left[1] - right[1]))
    return distance == 0, distance, np.abs(second.astype(np.float64))


def _halves(integers: Array) -> tuple[Array, Array]:
    wide = integers if integers.dtype == np.uint64 else integers.astype(np.int64, copy=False)
    return (wide >> 32).astype(np.float64), wide.astype(np.uint32).astype(np.float64)


def _length(values: Array) -> Array:
    """Not `np.abs` for complex numbers: its last bit depends on the C library."""
    if values.dtype.kind != "c":
        return np.asarray(np.abs(values))
    x, y = values.real.astype(np.float64), values.imag.astype(np.float64)
    square = np.maximum(np.abs(x), np.abs(y)) ** 2
    factor = np.where(square > 2.0**600, 2.0**-600, np.where(square < 2.0**-600, 2.0**600, 1.0))
    x, y = x * factor, y * factor
    return np.asarray(np.sqrt(x * x + y * y) / factor, values.real.dtype)
