"""A case is a workload reduced to a layout, in the terms that torch can express: forward strides, then a flip."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import tritensor as tt
from tritensor._arrays.devices import CPU
from tritensor._arrays.storage import FixedStorage
from tritensor._layout import formats, views
from tritensor._layout.arguments import as_int, as_ints, wrap_dim
from tritensor._layout.indexing import indexed
from tritensor._layout.layout import Ints, Layout, pack, reach
from tritensor._plan.elements import ELEMENTS

TritensorCall = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]

TOLERANCES = {"rtol": 1e-5, "atol": 0.0}
_SHORT_DIM = 16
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
    channel_dim: int | None = None
    samples: bool = False

    @property
    def option_shapes(self) -> dict[str, Ints]:
        """Of the `scale`, `bias` and `samples` that the call is given."""
        shapes: dict[str, Ints] = {"samples": self.shape[:1]} if self.samples else {}
        if self.channel_dim is not None:
            size, *after = self.shape[self.channel_dim :]
            shapes |= dict.fromkeys(("scale", "bias"), (size, *[1] * len(after)))
        return shapes

    @property
    def spares_temporaries(self) -> bool:
        """Whether peak memory is part of what this call is for."""
        return bool(self.option_shapes) or self.op in ("flip_", "compare", "fingerprint")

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
        other = 0 if self.op == "fingerprint" else prod(self.shape) * ELEMENTS[self.out_dtype].size
        return distinct * ELEMENTS[self.dtype].size + other

    def resized(self, traffic: int) -> "Case":
        """The source's slowest dims change. A short one that is fast on either side shapes the pattern, and stays."""
        case, dims = self, [dim for dim in range(len(self.shape)) if self.shape[dim] > 1]
        for dim in sorted(dims, key=lambda dim: -self.strides[dim]):
            slow = all(
                strides[dim] >= min(1024, max(strides[k] for k in dims)) for strides in (self.strides, self.out_strides)
            )
            if self.shape[dim] <= _SHORT_DIM and not slow:
                continue
            size = max(round(case.shape[dim] * traffic / case.traffic), 1 if slow else _SHORT_DIM)
            if self.shape[dim] % 16 == 0 and size > 16:
                size = round(size / 16) * 16
            case = case._with_size(dim, size)
            if case.traffic < 2 * traffic:
                break
        # A slice of the slowest dim would leave a long unused stretch in front. Its alignment is what matters.
        return replace(case, offset=self.offset % 256)

    def _with_size(self, dim: int, size: int) -> "Case":
        """Slower dims close up, or make room."""
        own, old = self.strides[dim], self.shape[dim]
        strides = tuple(stride * size // old if stride > own > 0 else stride for stride in self.strides)
        return replace(self, shape=(*self.shape[:dim], size, *self.shape[dim + 1 :]), strides=strides)

    def call(self, source: Any, other: Any, options: dict[str, Any]) -> TritensorCall:
        """The function and its arguments. `other` is the second side of a comparison."""
        if self.op == "copy":
            return tt.flip, (source, self.flips), {"dtype": self.out_dtype, "memory_format": self.out_format, **options}
        if self.op == "flip_":
            return tt.flip_, (source, self.flips), {}
        view = tt.wrap(source).flipped(self.flips) if self.flips else source
        if self.op == "fingerprint":
            return tt.fingerprint, (view,), {}
        return (tt.compare, (view, other), TOLERANCES) if self.op == "compare" else (tt.equal, (view, other), {})

    def dry_call(self) -> TritensorCall:
        """Over made-up addresses: only for executors that move no data."""
        options = {
            name: tt.empty(shape, dtype="bool" if name == "samples" else "float32")
            for name, shape in self.option_shapes.items()
        }
        source = _unbacked(2**60, self.dtype, Layout(self.shape, self.strides, self.offset))
        return self.call(source, _unbacked(2**62, self.out_dtype, Layout(self.shape, self.out_strides)), options)


def _unbacked(address: int, dtype: str, layout: Layout) -> tt.Tensor:
    return tt.Tensor._over(FixedStorage(None, CPU, True, address, 2**60), ELEMENTS[dtype], pack(*layout))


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
