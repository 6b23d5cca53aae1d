"""A walk visits two layouts in step. Each simplification here keeps the pairs of bytes that it visits."""

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from tritensor._layout.layout import reach
from tritensor._plan.elements import WORDS, Element
from tritensor._plan.forms import Form

# The widest access that a GPU thread can make, and so the only alignment that matters.
VECTOR_BYTES = 16
_LONG_RUN_BYTES = 256


class Axis(NamedTuple):
    """A size, and the stride on each side in that side's items."""

    size: int
    source: int
    target: int

    def reversed(self) -> "Axis":
        return Axis(self.size, -self.source, -self.target)


class Side(NamedTuple):
    element: Element
    start: int  # bytes from the array's address to the first item visited
    phase: int  # that item's address, modulo VECTOR_BYTES

    def moved(self, items: int) -> "Side":
        distance = items * self.element.size
        return Side(self.element, self.start + distance, (self.phase + distance) % VECTOR_BYTES)

    def packed(self, items: int) -> "Side":
        """The same start, read as words of this many items."""
        return self if items == 1 else self._replace(element=WORDS[items * self.element.size])

    def aligned_to(self, items: int) -> bool:
        return self.phase % (items * self.element.size) == 0

    def fits(self, vector: int, lengths: Iterable[int]) -> bool:
        """Whether the start, and all these lengths and strides, are whole vectors."""
        return self.aligned_to(vector) and all(length % vector == 0 for length in lengths)


class Walk(NamedTuple):
    """Axes run from the target's fastest to its slowest. There is always at least one."""

    axes: tuple[Axis, ...]
    source: Side
    target: Side

    @property
    def items(self) -> int:
        return prod(axis.size for axis in self.axes)

    @property
    def span(self) -> int:
        """The distance in items between the lowest and highest address, on the side where it is longer."""
        sizes, *sides = zip(*self.axes, strict=True)
        return max(high - low for low, high in (reach(sizes, strides) for strides in sides))

    @property
    def item_bytes(self) -> int:
        return max(self.source.element.size, self.target.element.size)

    @property
    def pair_bytes(self) -> int:
        return self.source.element.size + self.target.element.size


def walk_over(source: Form, target: Form, source_phase: int, target_phase: int) -> Walk:
    """The shortest walk over two forms of one shape, in the order of the target's addresses."""
    first, second = Side(source.element, 0, source_phase), Side(target.element, 0, target_phase)
    axes = []
    for axis in map(Axis, source.shape, source.strides, target.strides):
        # With both strides 0, every step would visit the same pair again.
        if axis.size == 1 or axis.source == axis.target == 0:
            continue
        if (axis.target or axis.source) < 0:
            first, second = first.moved((axis.size - 1) * axis.source), second.moved((axis.size - 1) * axis.target)
            axes.append(axis.reversed())
        else:
            axes.append(axis)
    axes.sort(key=lambda axis: (axis.target == 0, axis.target, abs(axis.source)))
    return Walk(merged(axes), first, second)


def merged(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """Neighbours joined wherever the slower one carries on where the faster one ends, on both sides."""
    result: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if result:
            size, source, target = result[-1]
            if (axis.source, axis.target) == (size * source, size * target):
                result[-1] = Axis(size * axis.size, source, target)
                continue
        result.append(axis)
    return tuple(result) or (Axis(1, 1, 1),)


def folded(walk: Walk) -> Walk:
    """The same bytes as the widest words that the inner run and the alignment allow.

    Only for walks that do not look at values. A run that fits one word disappears, which uncovers
    the pattern above it: a transpose of RGBA pixels becomes a transpose of 4-byte items.
    """
    size = walk.source.element.size
    inner, *outer = walk.axes
    factor = VECTOR_BYTES // size if inner.source == inner.target == 1 else 1
    while factor > 1 and not _divides(walk, factor):
        factor //= 2
    if size * factor < 8 and size * inner.size >= _LONG_RUN_BYTES:
        # Long rows are shifted into whole vectors anyway, and each item size is another compilation.
        factor = 1
    word = WORDS[size * factor]
    axes = (inner._replace(size=inner.size // factor), *in_units(outer, factor, factor))
    return Walk(merged(axes), walk.source._replace(element=word), walk.target._replace(element=word))


def in_units(axes: Iterable[Axis], source_unit: int, target_unit: int) -> tuple[Axis, ...]:
    return tuple(Axis(size, source // source_unit, target // target_unit) for size, source, target in axes)


def _divides(walk: Walk, factor: int) -> bool:
    inner, *outer = walk.axes
    return walk.source.fits(factor, (axis.source for axis in outer)) and walk.target.fits(
        factor, (inner.size, *(axis.target for axis in outer))
    )
