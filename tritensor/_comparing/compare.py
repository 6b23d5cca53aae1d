"""`compare`, for one pair of arrays or for many at once."""

import struct
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from tritensor._arrays import kinds
from tritensor._arrays.devices import CPU
from tritensor._arrays.operand import Operand
from tritensor._arrays.untraced import untraced
from tritensor._comparing.reports import Comparison
from tritensor._comparing.totals import run_jobs
from tritensor._layout.layout import Ints
from tritensor._moves.move import as_number
from tritensor._moves.transfer import packed_copy
from tritensor._plan.forms import check_same_device
from tritensor._plan.planner import plan_compare
from tritensor._selection import executor_for

if TYPE_CHECKING:
    from tritensor._types import Array

# What crosses between two devices at a time.
_PIECE_BYTES = 512 * 1024


class Pair(NamedTuple):
    """Two arrays of one shape, on any devices."""

    actual: Operand
    expected: Operand
    rtol: float
    atol: float
    equal_nan: bool


@untraced
def compare(
    actual: "Array", expected: "Array", *, rtol: float = 0.0, atol: float = 0.0, equal_nan: bool = False
) -> Comparison:
    """How many elements differ, the first that does, and the largest errors, in one pass with no temporary.

    A pair is close if it is equal, or if both are finite and `|actual - expected| <= atol + rtol * |expected|`.

    >>> import numpy as np, tritensor as tt
    >>> print(tt.compare(np.array([1.0, 2.0, 5.0]), np.array([1.0, 2.0, 4.0]), rtol=0.1))
    1 of 3 elements differ (33.3%), first at (2,); largest error 1 absolute, 0.25 relative
    """
    first, second = kinds.describe(actual, allow_recorded=True), kinds.describe(expected, allow_recorded=True)
    check_same_device(first.form, second.form)
    if first.form.shape != second.form.shape:
        raise ValueError(f"shapes {first.form.shape} and {second.form.shape} differ; expand or reshape one first")
    return compare_pairs(
        [Pair(first, second, as_tolerance("rtol", rtol), as_tolerance("atol", atol), bool(equal_nan))]
    )[0]


def as_tolerance(name: str, value: Any) -> float:
    try:
        number = as_number(name, value.item() if kinds.is_array(value) and not value.shape else value)
    except TypeError:
        raise TypeError(f"{name} must be one real number, not {value!r}") from None
    if not number >= 0:
        raise ValueError(f"{name} is {value!r}; a tolerance must be 0 or more")
    return number


def compare_pairs(pairs: Sequence[Pair]) -> list[Comparison]:
    together = {place: pair for place, pair in enumerate(pairs) if pair.actual.device == pair.expected.device}
    totals = iter(run_jobs([(pair.actual.device, partial(_start, pair)) for pair in together.values()]))
    return [
        _from_totals(next(totals), pair.actual.form.shape) if place in together else _across_devices(pair)
        for place, pair in enumerate(pairs)
    ]


def _start(pair: Pair, totals: Operand) -> None:
    actual, expected, rtol, atol, equal_nan = pair
    if actual.form.count:
        plan = plan_compare(actual.form, expected.form, equal_nan)
        executor_for(totals.device).run(plan, [actual, expected], (totals, rtol, atol))


def _from_totals(totals: Ints, shape: Ints) -> Comparison:
    position, index = totals[1] ^ (2**64 - 1), []
    for size in reversed(shape) if totals[0] else ():
        position, rest = divmod(position, size)
        index.append(rest)
    absolute, relative = struct.unpack("2d", struct.pack("2Q", *totals[2:]))
    return Comparison(totals[0], tuple(reversed(index)) if totals[0] else None, absolute, relative, prod(shape))


def _across_devices(pair: Pair) -> Comparison:
    """One side is sent to the other's GPU, piece by piece."""
    device = pair.expected.device if pair.actual.device == CPU else pair.actual.device
    whole, item_bytes = pair.actual.form, next(side.form.element.size for side in pair[:2] if side.device != device)
    mismatches, first, absolute, relative = 0, None, 0.0, 0.0
    for corner, shape in _pieces(whole.shape, _PIECE_BYTES // item_bytes):
        sides = (_on(device, side.box(corner, shape)) for side in pair[:2])
        (found,) = compare_pairs([Pair(next(sides), next(sides), *pair[2:])])
        if first is None and found.first_index is not None:
            first = tuple(map(sum, zip(corner, found.first_index, strict=True)))
        mismatches += found.mismatches
        absolute, relative = max(absolute, found.max_abs_error), max(relative, found.max_rel_error)
    return Comparison(mismatches, first, absolute, relative, whole.count)


def _on(device: str, source: Operand) -> Operand:
    return source if source.device == device else packed_copy(source, device)


def _pieces(shape: Ints, most: int) -> Iterator[tuple[Ints, Ints]]:
    """The corner and shape of boxes of at most `most` elements, which follow each other in row-major order."""
    extents: Ints = ()
    for size in reversed(shape):
        extents = max(min(size, most // prod(extents)), 1), *extents
        most = most if extents[0] == size else 1
    for corner in product(*(range(0, size, extent) for size, extent in zip(shape, extents, strict=True))):
        yield corner, tuple(min(extent, size - at) for size, extent, at in zip(shape, extents, corner, strict=True))
