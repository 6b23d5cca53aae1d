"""Sorting calls into kinds, which share a race. Every call of the five ops pays for this, so it looks at little.

A kind has one op, dtypes and order of dims in memory, and nearby sizes. Its lengths and shifts may vary.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tritensor._accelerate.choices import DENSE, MOST_PARTS, NOT_PLAIN, PARTS, PLAIN, TOO_SMALL
from tritensor._accelerate.race import OURS, Race, Side
from tritensor._caches import cached
from tritensor._layout.layout import Ints

Arguments = tuple[Any, ...]  # of an op, in the order of its schema
# The size of a call, in steps of √2, and then all that it has in common with the others of its kind.
Key = tuple[Any, ...]

# A kind covers four times the size of its first call, and a quarter of it.
_NEARBY_STEPS = 4
# A stride up to this is a pixel's channels, or a step, and decides the kernel. Of a longer one only the order counts.
_SHORT_STRIDE = 4


class Kind:
    def __init__(self, key: Key, op: str, arguments: Sequence[Any], races: bool) -> None:
        self._key, self.name, self.race = key, _name(op, arguments), Race()
        self.keeper: Side | None = None if races else OURS  # None until the race is decided
        self.failure: str | None = None
        self.calls = self.our_traffic = 0

    def covers(self, key: Key) -> bool:
        return key[1:] == self._key[1:] and abs(key[0] - self._key[0]) <= _NEARBY_STEPS

    def read_times(self) -> None:
        self.race.read()
        self.keeper = self.keeper or self.race.winner


def _of_two_sides(op: str, arguments: Arguments, min_bytes: int) -> Key | str:
    first, second = arguments[0], arguments[1]
    if type(first) not in PLAIN or type(second) not in PLAIN:
        return NOT_PLAIN
    size = first.nbytes + second.nbytes
    if size < min_bytes:
        return TOO_SMALL
    strides, second_strides, same_count = first.stride(), second.stride(), first.numel() == second.numel()
    if strides == second_strides and same_count and op == "copy_" and first.is_contiguous():
        return DENSE
    layouts = _outline(strides), _outline(second_strides)
    return (size * size).bit_length(), op, first.get_device(), first.dtype, second.dtype, layouts, same_count


def _of_one_tensor(op: str, arguments: Arguments, min_bytes: int) -> Key | str:
    x = arguments[0]
    if type(x) not in PLAIN:
        return NOT_PLAIN
    size = 2 * x.nbytes
    if size < min_bytes:
        return TOO_SMALL
    # The dims come last. A roll of all the elements has only its shift.
    dims = () if op == "roll" and len(arguments) == 2 else tuple(arguments[-1])
    return (size * size).bit_length(), op, x.get_device(), x.dtype, _outline(x.stride()), dims


def _of_parts(op: str, arguments: Arguments, min_bytes: int) -> Key | str:
    parts, size = arguments[0], 0
    if not 1 < len(parts) <= MOST_PARTS:
        return PARTS
    for last in parts:
        if type(last) not in PLAIN:
            return NOT_PLAIN
        size += last.nbytes
    first = parts[0]
    # A part may be promoted, but to no more than 8 times its size.
    if 2 * size < min_bytes and (9 * size < min_bytes or len({part.dtype for part in parts}) == 1):
        return TOO_SMALL
    layouts = _outline(first.stride()), _outline(last.stride())
    return (size * size).bit_length(), op, first.get_device(), first.dtype, layouts, len(parts), arguments[1:]


# Each gives a call's key, or an obvious reason to leave it with torch.
KEYS: dict[str, Callable[[str, Arguments, int], Key | str]] = {
    "copy_": _of_two_sides,
    "flip": _of_one_tensor,
    "roll": _of_one_tensor,
    "cat": _of_parts,
    "equal": _of_two_sides,
}


@cached
def _outline(strides: Ints) -> Ints:
    """(6304, 1, 197) gives (-3, 1, -2): short strides as they are, and long ones by their rank."""
    ranked = sorted(strides)
    return tuple([stride if stride <= _SHORT_STRIDE else ~ranked.index(stride) for stride in strides])


def _name(op: str, arguments: Sequence[Any]) -> str:
    """By its first call, as in "flip [1] of 64x48 float32 (1,64)"."""
    if op == "cat":
        return f"cat of {len(arguments[0])} on dim {(*arguments, 0)[1]}, first {_array(arguments[0][0])}"
    if op == "copy_":
        return f"copy_ of {_array(arguments[1])} to {_array(arguments[0], beside=arguments[1])}"
    if op == "equal":
        return f"equal of {_array(arguments[0])} and {_array(arguments[1], beside=arguments[0])}"
    dims = arguments[1] if op == "flip" else (*arguments, ())[2]
    return f"{op} {list(dims)} of {_array(arguments[0])}"


def _array(x: torch.Tensor, beside: torch.Tensor | None = None) -> str:
    """Without the shape and the dtype that it shares with `beside`."""
    words = []
    if beside is None or x.shape != beside.shape:
        words.append("x".join(map(str, x.shape)))
    if beside is None or x.dtype != beside.dtype:
        words.append(str(x.dtype).removeprefix("torch."))
    return " ".join([*words, "contiguous" if x.is_contiguous() else f"({','.join(map(str, x.stride()))})"])
