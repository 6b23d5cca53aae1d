"""A layout maps an index to an offset: `offset + sum(index[d] * strides[d])`."""

from math import prod
from struct import Struct
from struct import error as StructError
from typing import NamedTuple

Ints = tuple[int, ...]

MAX_RANK = 64
INT64_MAX = 2**63 - 1

_PACKERS = tuple(Struct(f"{2 * rank + 1}q") for rank in range(MAX_RANK + 1))


class Layout(NamedTuple):
    """Strides and offset count elements. Strides are signed; the offset is that of index (0, ..., 0)."""

    shape: Ints
    strides: Ints
    offset: int = 0


def reach(shape: Ints, strides: Ints) -> tuple[int, int]:
    """The lowest and highest offset of any element, from the first. The shape must have elements."""
    low = high = 0
    for dim, stride in enumerate(strides):
        if stride < 0:
            low += (shape[dim] - 1) * stride
        else:
            high += (shape[dim] - 1) * stride
    return low, high


def check_shape(shape: Ints) -> None:
    if len(shape) > MAX_RANK:
        raise ValueError(f"rank {len(shape)} is above the limit of {MAX_RANK}; merge or drop some dims")
    for size in shape:
        if size < 0:
            raise ValueError(f"shape {shape} has the negative size {size}; sizes must be 0 or more")
    if prod(shape) > INT64_MAX:
        raise ValueError(f"shape {shape} has more than 2**63 - 1 elements")


def pack(shape: Ints, strides: Ints, offset: int) -> bytes:
    """A layout at 8 bytes a number. As tuples of Python ints it would take up to five times that."""
    try:
        return _PACKERS[len(shape)].pack(*shape, *strides, offset)
    except (IndexError, StructError):
        check_shape(shape)
        raise ValueError(f"shape {shape}, strides {strides} and offset {offset} must fit in 64 bits") from None


def unpack(packed: bytes) -> Layout:
    rank = len(packed) // 16
    numbers = _PACKERS[rank].unpack(packed)
    return Layout(numbers[:rank], numbers[rank:-1], numbers[-1])


def packed_offset(packed: bytes) -> int:
    offset: int = _PACKERS[0].unpack_from(packed, -8)[0]
    return offset
