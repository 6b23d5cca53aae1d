"""A case is a workload reduced to a layout, in the terms that torch can express: forward strides, then a flip."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import tritensor as tt
from tritensor._layout import formats, views
from tritensor._layout.arguments import as_int, as_ints, wrap_dim
from tritensor._layout.indexing import indexed
from tritensor._layout.layout import Ints, Layout, reach
from tritensor._plan.elements import ELEMENTS

_VIEW_FORMS = (
    '["permute", dims], ["flip", dims], ["reshape", shape], ["expand", shape] or ["slice", dim, start, stop, step]'
)


@dataclass(frozen=True)
class Case:
    op: str
    shape: Ints
    strides: Ints  # none is negative
    offset: int
    flips: Ints
    dtype: str
    out_dtype: str
    out_format: str

    @property
    def span(self) -> int:
        """Items in the buffer under the source."""
        return self.offset + reach(self.shape, self.strides)[1] + 1

    @property
    def out_strides(self) -> Ints:
        if self.out_format == formats.PRESERVE:
            return formats.preserved_strides(self.shape, self.strides)
        return formats.format_strides(self.shape, self.out_format)

    @property
    def traffic(self) -> int:
        """Distinct bytes read, plus bytes written or compared with."""
        distinct = prod(size for size, stride in zip(self.shape, self.strides, strict=True) if stride)
        return distinct * ELEMENTS[self.dtype].size + prod(self.shape) * ELEMENTS[self.out_dtype].size

    def resized(self, traffic: int) -> "Case":
        """Only the source's slowest dims change, so the access pattern stays. Long ones keep to multiples of 16."""
        case = self
        for dim in sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim]):
            if self.shape[dim] == 1:
                continue
            size = max(round(case.shape[dim] * traffic / case.traffic), 1)
            if self.shape[dim] % 16 == 0 and size > 16:
                size = round(size / 16) * 16
            case = replace(case, shape=(*case.shape[:dim], size, *case.shape[dim + 1 :]))
            if case.traffic < 2 * traffic:
                break
        # A slice of the slowest dim would leave a long unused stretch in front. Its alignment is what matters.
        return replace(case, offset=self.offset % 256)

    def untouched_call(self) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        """The function and its arguments, over host memory that is never touched and so costs nothing."""
        source = tt.empty(self.span, dtype=self.dtype).as_strided(self.shape, self.strides, self.offset)
        if self.op == "copy":
            return tt.flip, (source, self.flips), {"dtype": self.out_dtype, "memory_format": self.out_format}
        other = tt.empty_like(source, dtype=self.out_dtype, memory_format=self.out_format)
        return tt.equal, (source.flipped(self.flips), other), {}


def case_of(op: str, layout: Layout, dtype: str, out_dtype: str, out_format: str) -> Case:
    flips = tuple(dim for dim, stride in enumerate(layout.strides) if stride < 0 and layout.shape[dim] > 1)
    shape, strides, offset = views.flipped(layout, flips)
    return Case(op, shape, tuple(map(abs, strides)), offset, flips, dtype, out_dtype, out_format)


def layout_after(shape: Sequence[int], steps: Sequence[Sequence[Any]]) -> Layout:
    layout = Layout(tuple(shape), formats.format_strides(tuple(shape), formats.CONTIGUOUS))
    for place, step in enumerate(steps, 1):
        try:
            layout = _apply(layout, step)
            if 0 in layout.shape:
                raise ValueError("it leaves no elements")
        except (IndexError, TypeError, ValueError) as error:
            raise ValueError(f"view {place}, {step}: {error}") from None
    return layout


def _apply(layout: Layout, step: Sequence[Any]) -> Layout:
    match step:
        case ["permute", dims]:
            return views.permute(layout, as_ints(dims, "dims"))
        case ["flip", dims]:
            return views.flipped(layout, as_ints(dims, "dims"))
        case ["expand", sizes]:
            return views.expand(layout, as_ints(sizes, "sizes"))
        case ["reshape", sizes]:
            reshaped = views.reshaped(layout, views.infer_shape(as_ints(sizes, "shape"), prod(layout.shape)))
            if reshaped is None:
                raise ValueError("after the views before it this would be a copy; reshape earlier")
            return reshaped
        case ["slice", dim, *bounds] if len(bounds) in (2, 3):
            before = (slice(None),) * wrap_dim(as_int(dim, "dim"), len(layout.shape))
            return indexed(layout, (*before, slice(*bounds)))
    raise ValueError(f"a view is {_VIEW_FORMS}")
