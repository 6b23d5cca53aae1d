"""How `compare` adds up sums of squares: exactly, so that the order in which their parts arrive changes nothing.

A part is a float64, summed by one program or over one block. The whole is a fixed-point number, wide enough for the
square of any float64. It is held as 32-bit digits, each in a 64-bit total, which leaves room for carries.
"""

import struct
from collections.abc import Sequence
from math import inf, isqrt, ulp

# Squares of float64 can overflow or vanish, so they are summed after scaling by each of these powers of two.
# The first sum that is finite has lost nothing to either.
SCALES = (600, 0, -600)
# The place of the units: that of the smallest float64, under the square of the first scale.
POINT = 1074 + 2 * SCALES[0]
DIGIT_BITS = 32
DIGITS = (POINT + 1024 - 2 * SCALES[-1]) // DIGIT_BITS + 3


def fixed_point(scaled_sum: float, scale: int) -> int:
    numerator, denominator = scaled_sum.as_integer_ratio()
    return (numerator << POINT - 2 * scale) // denominator


def to_digits(number: int) -> list[int]:
    return list(struct.unpack(f"<{DIGITS}I", number.to_bytes(4 * DIGITS, "little")))


def from_digits(digits: Sequence[int]) -> int:
    return sum(digit << DIGIT_BITS * place for place, digit in enumerate(digits) if digit)


def root_of_ratio(numerator: int, denominator: int) -> float:
    """It is 0 only where the numerator is."""
    if not numerator:
        return 0.0
    try:
        # The shift keeps 64 bits in each integer root.
        return max(isqrt(numerator << 128) / isqrt(denominator << 128), ulp(0.0))
    except (ZeroDivisionError, OverflowError):
        return inf
