"""The kernel of `compare`. The NumPy path has the same steps.

Programs merge their totals with integer atomics, so the order in which they finish changes nothing.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritensor.kernels.lib.casts import cast, decode, resolve, split_complex, value_type
from tritensor.kernels.lib.items import load_items
from tritensor.kernels.lib.lanes import by_lane
from tritensor.kernels.lib.registers import columns_of, unpack_words


@triton.jit
def compare(
    block: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    extras: tl.tuple,
    slot: tl.tuple,
    PATTERN: tl.constexpr,
    CONFIG: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    NATIVE_FLOAT8: tl.constexpr,
    TASK: tl.constexpr,
) -> None:
    """Counts the pairs that are not close, and finds the first of them and the largest errors.

    Masked lanes hold zeros on both sides, which count for nothing.
    """
    WORK: tl.constexpr = TASK.work
    NOWHERE: tl.constexpr = block.dtype.get_int_max_value()
    blocks, totals = slot.blocks, extras[0]
    rtol, atol = extras[1].to(value_type(WORK)), extras[2].to(value_type(WORK))
    LANES: tl.constexpr = CONFIG.lanes
    count, first = tl.zeros([LANES], blocks.dtype), tl.full([LANES], NOWHERE, blocks.dtype)
    most_absolute, most_relative = tl.zeros([LANES], rtol.dtype), tl.zeros([LANES], rtol.dtype)
    while block < blocks:
        pieces = PATTERN(block, source, target, slot.origins, slot.geometry, CONFIG, SOURCE, TARGET, ())
        for k in tl.static_range(len(pieces)):
            actual, pointers, inside, positions = pieces[k]
            actual, expected = resolve(actual, SOURCE), resolve(load_items(pointers, inside, TARGET), TARGET)
            if TASK.paired is not None and SOURCE.size == 4:
                ITEM: tl.constexpr = TASK.paired
                actual, expected = unpack_words(actual, ITEM), unpack_words(expected, ITEM)
                close, absolute, relative = errors(actual, expected, rtol, atol, ITEM, ITEM, NATIVE_FLOAT8, TASK)
            else:
                close, absolute, relative = errors(actual, expected, rtol, atol, SOURCE, TARGET, NATIVE_FLOAT8, TASK)
            found, lowest = _mismatches(close, positions[0], NOWHERE, LANES, CONFIG)
            count, first = count + found, tl.minimum(first, lowest)
            # Both of these pass over NaN.
            most_absolute = tl.maximum(most_absolute, tl.max(by_lane(absolute, LANES), 1))
            most_relative = tl.maximum(most_relative, tl.max(by_lane(relative, LANES), 1))
        block += slot.programs

    tl.atomic_add(totals, tl.sum(count).to(tl.uint64), sem="relaxed")
    tl.atomic_max(totals + 1, (-1 - tl.min(first).to(tl.int64)).to(tl.uint64), sem="relaxed")
    # Floats that are not negative sort as their bits do.
    tl.atomic_max(totals + 2, tl.max(most_absolute).to(tl.float64).to(tl.uint64, bitcast=True), sem="relaxed")
    tl.atomic_max(totals + 3, tl.max(most_relative).to(tl.float64).to(tl.uint64, bitcast=True), sem="relaxed")


@triton.jit
def _mismatches(
    close: tl.tensor, positions: tl.tensor, NOWHERE: tl.constexpr, LANES: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """How many each lane has, and the lowest position of any."""
    if _positions_run_on(CONFIG):
        # One sum gives both. The count is its low five bits, and its exponent names the first place.
        places, total = columns_of(close), tl.zeros([LANES, 1], tl.float32)
        for k in tl.static_range(len(places)):
            total = tl.where(places[k], total, total + ((1 << 20 >> k) + 1))
        total = tl.ravel(total)
        lowest = tl.ravel(columns_of(positions)[0]) + (127 + 20 - (total.to(tl.int32, bitcast=True) >> 23))
        result = total.to(tl.int32) & 31, tl.where(total == 0, NOWHERE, lowest)
    else:
        count = tl.sum(by_lane(tl.where(close, 0, 1), LANES), 1)
        result = count, tl.min(by_lane(tl.where(close, NOWHERE, positions), LANES), 1)
    return result


@triton.constexpr_function
def _positions_run_on(config: Any) -> bool:
    return bool(config.runs_along(0))


@triton.jit
def errors(
    actual: tl.tensor,
    expected: tl.tensor,
    rtol: tl.tensor,
    atol: tl.tensor,
    ACTUAL: tl.constexpr,
    EXPECTED: tl.constexpr,
    NATIVE_FLOAT8: tl.constexpr,
    TASK: tl.constexpr,
) -> tl.tuple:
    """Whether each pair is close, and its absolute and relative errors, which are NaN unless both are finite."""
    if ACTUAL.kind == "complex" or EXPECTED.kind == "complex":
        left, right = _parts(actual, ACTUAL, NATIVE_FLOAT8, TASK), _parts(expected, EXPECTED, NATIVE_FLOAT8, TASK)
        same = (left[0] == right[0]) & (left[1] == right[1])
        if TASK.equal_nan:
            same |= ((left[0] != left[0]) | (left[1] != left[1])) & ((right[0] != right[0]) | (right[1] != right[1]))
        distance = _if_finite(_if_finite(_length(left[0] - right[0], left[1] - right[1]), left), right)
        size = _length(right[0], right[1])
    elif TASK.integers:
        first, second = decode(actual, ACTUAL, False), decode(expected, EXPECTED, False)
        left, right = _halves(first), _halves(second)
        # Both differences are exact, so only their sum rounds, and never to zero.
        distance = tl.abs((left[0] - right[0]) * 4294967296.0 + (left[1] - right[1]))
        same, size = distance == 0, tl.abs(second.to(tl.float64))
    else:
        first = decode(actual, ACTUAL, NATIVE_FLOAT8).to(rtol.dtype)
        second = decode(expected, EXPECTED, NATIVE_FLOAT8).to(rtol.dtype)
        same = first == second
        if TASK.equal_nan:
            same |= (first != first) & (second != second)
        distance, size = _if_finite(tl.abs(first - second), (first, second)), tl.abs(second)
    return same | (distance <= atol + rtol * size), distance, _ratio(distance, size)


@triton.jit
def _ratio(distance: tl.tensor, size: tl.tensor) -> tl.tensor:
    """In float32 a GPU's `/` is the same two-ulp reciprocal, behind range checks that cost twice these."""
    if size.dtype == tl.float32:
        factor = tl.where(size < 2.0**-60, 2.0**26, 0.25)
        ratio = libdevice.fast_dividef(distance * factor, size * factor)
    else:
        ratio = distance / size
    return ratio


@triton.jit
def _if_finite(distance: tl.tensor, pair: tl.tuple) -> tl.tensor:
    """NaN unless both are finite: zero times anything else is NaN."""
    zero = tl.zeros_like(distance)
    return tl.fma(pair[0], zero, tl.fma(pair[1], zero, distance))


@triton.jit
def _parts(bits: tl.tensor, ITEM: tl.constexpr, NATIVE_FLOAT8: tl.constexpr, TASK: tl.constexpr) -> tl.tuple:
    COMPLEX: tl.constexpr = TASK.complex_work
    WORK: tl.constexpr = TASK.work
    real, imaginary = split_complex(cast(bits, ITEM, COMPLEX, NATIVE_FLOAT8), COMPLEX)
    return real.to(value_type(WORK), bitcast=True), imaginary.to(value_type(WORK), bitcast=True)


@triton.jit
def _length(real: tl.tensor, imaginary: tl.tensor) -> tl.tensor:
    """In float64, scaled by a power of two where the squares would overflow or vanish."""
    x, y = real.to(tl.float64), imaginary.to(tl.float64)
    if real.dtype == tl.float64:
        largest = tl.maximum(tl.abs(x), tl.abs(y))
        up, down = tl.full([], 2.0**600, tl.float64), tl.full([], 2.0**-600, tl.float64)
        factor = tl.where(largest * largest > up, down, tl.where(largest * largest < down, up, 1.0))
        x, y = x * factor, y * factor
        length = tl.sqrt(x * x + y * y) / factor
    else:
        length = tl.sqrt(x * x + y * y).to(real.dtype)
    return length


@triton.jit
def _halves(integer: tl.tensor) -> tl.tuple:
    """The upper and lower 32 bits, each exact as a float64."""
    wide = integer if integer.dtype == tl.uint64 else integer.to(tl.int64)
    return (wide >> 32).to(tl.float64), wide.to(tl.uint32).to(tl.float64)
