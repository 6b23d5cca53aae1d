"""How far apart two items are, under the planner's `Compare` task. The NumPy path has the same steps."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritensor.kernels.casts import cast, decode, split_complex, value_type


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
