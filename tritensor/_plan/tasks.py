"""What a plan does with each pair of items. A task is a compile-time argument of its kernel.

Besides the two sides, a task may take extras: arrays, and numbers, which are always float64.
"""

from dataclasses import dataclass
from math import prod
from typing import ClassVar

from tritensor._plan.elements import BOOL, ELEMENTS, WORDS, Element
from tritensor._plan.walk import Walk

# The element of each extra, or None for a number.
ExtraElements = tuple[Element | None, ...]

# A comparison or a fingerprint adds to this many 64-bit totals, which start as zeros.
TOTALS = 4


@dataclass(frozen=True)
class Term:
    """A scale or a bias."""

    extra: int
    element: Element | None = None  # None for a number
    track: int = 0


@dataclass(frozen=True)
class Copy:
    """Casts the source into the target, perhaps scaled and biased on the way."""

    kernel: ClassVar = "copy"

    scale: Term | None = None
    bias: Term | None = None
    work: Element | None = None  # the dtype that terms are applied in, if there are any
    # If set, the last extra and the last track are `samples`, and only those with this value are copied.
    wanted: bool | None = None

    @property
    def terms(self) -> tuple[Term, ...]:
        return tuple(term for term in (self.scale, self.bias) if term)

    @property
    def extras(self) -> ExtraElements:
        return *(term.element for term in self.terms), *[BOOL] * (self.wanted is not None)


@dataclass(frozen=True)
class Swap:
    """The two sides, which mirror each other, change places."""

    kernel: ClassVar = "swap"
    extras: ClassVar[ExtraElements] = ()


@dataclass(frozen=True)
class Equal:
    """Clears a flag if any pair differs."""

    kernel: ClassVar = "equal"
    extras: ClassVar[ExtraElements] = (BOOL,)

    common: Element  # the dtype that values are compared in, or BITS
    equal_nan: bool = False
    packed: bool = False  # the walk's items are words, each holding one or more values of `common`
    alias: bool = False  # both sides are the same elements, so only a NaN can differ


@dataclass(frozen=True)
class Compare:
    """Measures how the pairs differ, given rtol and atol. Its track is the row-major position.

    The totals are the mismatches, the first one's position with its bits inverted, and the bits of the largest absolute
    and relative errors as float64.
    """

    kernel: ClassVar = "compare"
    extras: ClassVar[ExtraElements] = (WORDS[8], None, None)

    work: Element  # float32 or float64
    equal_nan: bool
    integers: bool  # both sides are integers, and one has more bits than `work` holds
    paired: Element | None = None  # both sides are this, which is cheaper to widen when loaded two to a word

    @property
    def complex_work(self) -> Element:
        return ELEMENTS[f"complex{16 * self.work.size}"]


@dataclass(frozen=True)
class Fingerprint:
    """Adds the source into the two sums of docs/fingerprint.md. Its track is the row-major position in bytes."""

    kernel: ClassVar = "fingerprint"
    extras: ClassVar[ExtraElements] = (WORDS[8],)

    bools: bool  # every non-zero byte counts as 1


Task = Copy | Swap | Equal | Compare | Fingerprint

PLAIN_COPY = Copy()


def moves_words(walk: Walk, task: Task) -> bool:
    """Whether neighbours on the target's fastest axis may be regrouped without changing the result."""
    if isinstance(task, Copy):
        return walk.source.element is walk.target.element and not task.work and not any(walk.axes[0].tracks)
    return task.packed if isinstance(task, Equal) else isinstance(task, Swap)


def traffic(walk: Walk, task: Task) -> int:
    """The bytes of the two sides that must be read or written. What is broadcast counts once."""
    source = prod(axis.size for axis in walk.axes if axis.source) * walk.source.element.size
    target = prod(axis.size for axis in walk.axes if axis.target) * walk.target.element.size
    if isinstance(task, Fingerprint) or (isinstance(task, Equal) and task.alias):
        return source
    return (source + target) * (2 if isinstance(task, Swap) else 1)
