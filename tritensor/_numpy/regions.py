"""A region's arrays as NumPy views, whose dims are its batch axes and then its walk's axes, slowest first."""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from tritensor._arrays.dtypes import numpy_dtype
from tritensor._layout.layout import Ints
from tritensor._numpy import copying
from tritensor._numpy.blocks import Array, Block
from tritensor._plan.regions import Region
from tritensor._plan.tasks import Copy, Term

# All of memory as one buffer. A view made from it costs a tenth of one made through `__array_interface__`.
# It keeps nothing alive, so it must not outlast the call whose operands it describes.
_MEMORY: Any = (ctypes.c_char * (sys.maxsize - 1)).from_address(1)


class View(NamedTuple):
    shape: Ints
    dtype: np.dtype[Any]
    start: int  # bytes from the array's address
    strides: Ints  # in bytes

    def box(self, box: Block) -> "View":
        """Of its last dims. The whole of a view that overhangs its array might not even lie in the address space."""
        if not box:
            return self
        kept = len(self.shape) - len(box)
        start = self.start + sum(cut.start * stride for cut, stride in zip(box, self.strides[kept:], strict=True))
        return self._replace(shape=(*self.shape[:kept], *(cut.stop - cut.start for cut in box)), start=start)


def view_at(address: int, view: View) -> Array:
    shape, dtype, start, strides = view
    return np.ndarray(shape, dtype, _MEMORY, address + start - 1, strides)


class HostRegion(NamedTuple):
    region: Region
    source: View
    target: View
    move: copying.Move
    extras: dict[int, View]  # of each array of terms or `samples`, by its place among the extras

    @classmethod
    def of(cls, region: Region) -> "HostRegion":
        source = _view(region, 0, [axis.source for axis in region.batch])
        target = _view(region, 1, [axis.target for axis in region.batch])
        if not isinstance(task := region.task, Copy):
            return cls(region, source, target, copying.assign, {})
        extras = {
            term.extra: _view(region, 2 + term.track, [axis.tracks[term.extra] * item.size for axis in region.batch])
            for term in (*task.terms, None if task.wanted is None else task.samples)
            if term and (item := term.element)
        }
        return cls(region, source, target, copying.move_for(region.walk, task), extras)

    @property
    def task(self) -> Copy:
        return cast(Copy, self.region.task)

    def terms(self, extras: Sequence[Any], box: Block = (), shifts: Sequence[int] = ()) -> list[Array]:
        """`scale` and `bias`, given how far each window has been shifted."""
        return [self._extra(term, extras[term.extra], box, shifts) for term in self.task.terms]

    def mask(self, extras: Sequence[Any], box: Block = ()) -> Array | None:
        samples = self.task.samples
        return None if samples is None or self.task.wanted is None else self._extra(samples, extras[samples.extra], box)

    def _extra(self, term: Term, extra: Any, box: Block, shifts: Sequence[int] = ()) -> Array:
        if term.element is None:
            assert self.task.work is not None
            return np.broadcast_to(np.array(extra, numpy_dtype(self.task.work.name)), self.target.box(box).shape)
        windows = zip(shifts, self.region.windows, strict=False)
        items = sum(shift * window.extra_steps[term.extra] for shift, window in windows)
        return view_at(extra.address + items * term.element.size, self.extras[term.extra].box(box))


def _view(region: Region, place: int, batch_strides: list[int]) -> View:
    """Of the source, the target or a track."""
    walk = region.walk
    side, axes = (walk.source, walk.target, *walk.tracks)[place], walk.axes[::-1]
    shape = tuple(axis.size for axis in (*region.batch, *axes))
    strides = *batch_strides, *(axis.strides[place] * side.element.size for axis in axes)
    return View(shape, numpy_dtype(side.element.name), side.start, strides)
