"""Whether two indices of one layout reach the same element."""

from collections.abc import Iterator
from itertools import accumulate
from math import gcd, prod

from tritensor._layout.layout import Ints

# The question is NP-hard. Layouts made by slicing, permuting and flipping need one step a dim.
SEARCH_LIMIT = 200_000


def overlaps_itself(shape: Ints, strides: Ints) -> bool | None:
    """The exact answer, or None where SEARCH_LIMIT steps do not find it.

    Two indices collide when their difference `d`, not all zero, has `sum(d[k] * strides[k]) == 0`.
    The search picks `d` from the longest stride down, keeping what the shorter ones can still cancel.
    """
    if 0 in shape:
        return False
    dims = sorted((abs(stride), size - 1) for size, stride in zip(shape, strides, strict=True) if size > 1)
    reach_below = [0, *accumulate(stride * last for stride, last in dims)]
    if (dims and dims[0][0] == 0) or prod(shape) > reach_below[-1] + 1:
        return True
    divisor_below = [1, *accumulate((stride for stride, _ in dims), gcd)]

    def attempts(level: int, total: int, moved: bool) -> Iterator[bool]:
        stride, last = dims[level]
        slack = reach_below[level]
        # -d collides whenever d does, so the first move may be taken forwards.
        lowest = max(-last if moved else 0, -((slack + total) // stride))
        # The shorter strides only cancel multiples of their common divisor, which fixes the move modulo `period`.
        common = divisor_below[level + 1]
        period = max(divisor_below[level] // common, 1)
        lowest += (-(total // common) * pow(stride // common, -1, period) - lowest) % period
        for move in range(lowest, min(last, (slack - total) // stride) + 1, period):
            remainder = total + move * stride
            yield remainder == 0 and (moved or move != 0)
            if level:
                yield from attempts(level - 1, remainder, moved or move != 0)

    for step, collides in enumerate(attempts(len(dims) - 1, 0, False) if dims else ()):
        if collides or step == SEARCH_LIMIT:
            return collides or None
    return False
