"""Sorting calls into kinds, which share a race. Every call of the five ops pays for this, so it looks at little.

A kind has one op, dtypes and order of dims in memory, and nearby sizes. Its lengths and shifts may vary.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch

from tritensor._accelerate import choices
from tritensor._accelerate.choices import PLAIN
from tritensor._accelerate.race import OURS, Race, Side
from tritensor._caches import cached
from tritensor._layout.layout import Ints

# All that a kind's calls have in common, and then the size of one of them, in steps of √2.
Key = tuple[Hashable, int]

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
        return key[0] == self._key[0] and abs(key[1] - self._key[1]) <= _NEARBY_STEPS

    def read_times(self) -> None:
        self.race.read()
        self.keeper = self.keeper or self.race.winner


def _of_two_sides(op: str, min_bytes: int, first: Any, second: Any, non_blocking: bool = False) -> Key | str:
    if type(first) not in PLAIN or type(second) not in PLAIN:
        return choices.NOT_PLAIN
    size = first.nbytes + second.nbytes
    if size < min_bytes:
        return choices.TOO_SMALL
    strides, second_strides, same_count = first.stride(), second.stride(), first.numel() == second.numel()
    if strides == second_strides and same_count and op == "copy_" and _is_one_run(first):
        return choices.DENSE
    layouts = _outline(strides), _outline(second_strides), same_count
    return (op, first.get_device(), first.dtype, second.dtype, layouts), (size * size).bit_length()


def _is_one_run(x: torch.Tensor) -> bool:
    return x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)


def _of_a_flip(min_bytes: int, x: Any, dims: Sequence[int], op: str = "flip") -> Key | str:
    if type(x) not in PLAIN:
        return choices.NOT_PLAIN
    size = 2 * x.nbytes
    if size < min_bytes:
        return choices.TOO_SMALL
    return (op, x.get_device(), x.dtype, _outline(x.stride()), frozenset(dims)), (size * size).bit_length()


def _of_a_roll(min_bytes: int, x: Any, shifts: Sequence[int], dims: Sequence[int] = ()) -> Key | str:
    return _of_a_flip(min_bytes, x, dims, "roll")


def _of_a_cat(min_bytes: int, parts: Sequence[Any], dim: int = 0) -> Key | str:
    if not 1 < len(parts) <= choices.MOST_PARTS:
        return choices.PARTS
    size = 0
    for part in parts:
        if type(part) not in PLAIN:
            return choices.NOT_PLAIN
        size += part.nbytes
    first, last = parts[0], parts[-1]
    # A part may be promoted, but to no more than 8 times its size.
    if (2 if len(parts) == 2 and first.dtype is last.dtype else 9) * size < min_bytes:
        return choices.TOO_SMALL
    layouts = _outline(first.stride()), _outline(last.stride())
    return ("cat", first.get_device(), first.dtype, last.dtype, layouts, len(parts), dim), (size * size).bit_length()


# Each takes `min_bytes` and the op's arguments. It gives the call's key, or an obvious reason to leave it with torch.
KEYS: dict[str, Callable[..., Key | str]] = {
    "copy_": partial(_of_two_sides, "copy_"),
    "flip": _of_a_flip,
    "roll": _of_a_roll,
    "cat": _of_a_cat,
    "equal": partial(_of_two_sides, "equal"),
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
