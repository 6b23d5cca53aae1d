"""What a region does with each pair of items. A task is a compile-time argument of its kernel.

Besides the two sides, a task may take extras: arrays and numbers.
"""

from dataclasses import dataclass
from math import prod
from typing import ClassVar, Literal

from tritensor._plan.elements import BOOL, ELEMENTS, WORDS, Element
from tritensor._plan.squares import SCALES
from tritensor._plan.walk import Walk

# The element of each extra that is an array, and the type of each that is a number.
ExtraElements = tuple[Element | type[float] | type[int], ...]

# A comparison or a fingerprint adds to this many 64-bit totals, which start as zeros.
TOTALS = 5


@dataclass(frozen=True)
class Term:
    """How a copy finds one of its extras."""

    extra: int  # its place among them
    element: Element | None = None  # None for a number
    track: int = 0
    overhangs: bool = False  # it follows the source, and so may be read only inside the windows


@dataclass(frozen=True)
class Copy:
    """Casts the source into the target, perhaps scaled and biased on the way."""

    kernel: ClassVar = "copy"

    scale: Term | None = None
    bias: Term | None = None
    samples: Term | None = None
    starts: Term | None = None
    takes_fill: bool = False  # the last two extras are the halves of a source item's bits
    work: Element | None = None  # the dtype that terms are applied in, if there are any
    wanted: bool | None = None  # if set, only the samples with this value are copied
    windows: int = 0  # the last this many tracks are the positions in the region's windows
    # What lies outside the windows is left alone, or becomes the fill before the terms or zero after them.
    # A region that has a fill and no window is all outside.
    outside: Literal["kept", "fill", "zero"] = "kept"

    @property
    def terms(self) -> tuple[Term, ...]:
        return tuple(term for term in (self.scale, self.bias) if term)

    @property
    def extras(self) -> ExtraElements:
        given = (term for term in (self.scale, self.bias, self.samples, self.starts) if term)
        return *(term.element or float for term in given), *[int, int] * self.takes_fill

    @property
    def chooses(self) -> bool:
        """Whether it writes only some of its items, and finds out which at run time."""
        return self.wanted is not None or (self.windows > 0 and self.outside == "kept")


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


# What finite pairs are held to: atol alone; atol and rtol; those two where their sum may overflow; or a norm.
Tolerance = Literal["absolute", "relative", "huge", "norm"]


@dataclass(frozen=True)
class Compare:
    """Measures how the pairs differ, given rtol and atol. Its track is the row-major position.

    `differences.py` says what its totals hold.
    """

    kernel: ClassVar = "compare"
    extras: ClassVar[ExtraElements] = (WORDS[8], float, float)

    work: Element  # float32 or float64
    equal_nan: bool
    integers: bool  # both sides are integers, and one has more bits than `work` holds
    has_nan: bool  # a side is no integer
    narrow: bool  # both sides lie so far inside float32's range that no difference or quotient leaves it
    packable: Element | None  # both sides are this, and a pattern may load several as one 4-byte word
    swapped: bool  # the walk's source is the expected side
    row_major: bool  # the walk's target lies in row-major order, with no gaps
    tolerance: Tolerance

    @property
    def norm(self) -> bool:
        return self.tolerance == "norm"

    @property
    def scales(self) -> tuple[int, ...]:
        """The powers of two under which squares are summed."""
        return () if not self.norm else SCALES if self.work.size == 8 else (0,)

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
        same_bits = walk.source.element is walk.target.element and not task.work and task.outside == "kept"
        return same_bits and not any(walk.axes[0].tracks)
    return task.packed if isinstance(task, Equal) else isinstance(task, Swap)


def traffic(walk: Walk, task: Task) -> int:
    """The bytes of the two sides that must be read or written. What is broadcast counts once."""
    source = prod(axis.size for axis in walk.axes if axis.source) * walk.source.element.size
    target = prod(axis.size for axis in walk.axes if axis.target) * walk.target.element.size
    if isinstance(task, Fingerprint) or (isinstance(task, Equal) and task.alias):
        return source
    return (source + target) * (2 if isinstance(task, Swap) else 1)
