"""Which of torch's calls `accelerate` takes. Nothing here reads or writes a tensor's memory.

A call is taken only where torch's result is known to the bit, and its errors cannot arise. The reasons for leaving
one with torch are written for users, who see them in `tritensor record`.
"""

from collections.abc import Sequence
from functools import lru_cache, reduce
from math import prod
from typing import Any, NamedTuple

import torch

from tritensor._accelerate.calls import CALLS
from tritensor._arrays.dtypes import as_element
from tritensor._arrays.torch_internals import is_copy_on_write, means_its_bytes
from tritensor._executor import DryExecutor
from tritensor._layout.formats import is_dense
from tritensor._layout.layout import Ints, Layout, reach
from tritensor._optional import installed
from tritensor._plan.forms import CACHE_SIZE, CPU, VECTOR_BYTES
from tritensor._plan.regions import Plan
from tritensor._selection import using
from tritensor._tensor import unbacked
from tritensor._triton import tuning

# An estimate: an H100 moves this much in a few microseconds, so below it the host's time decides, and torch's is less.
DEFAULT_MIN_BYTES = 8 * 2**20

# torch's GPU kernels refuse more dims than this on ROCm.
_MOST_DIMS = 16
# Each part costs host time in Python, where torch joins dozens in one launch.
_MOST_PARTS = 8
# Bytes of made-up address space for each tensor of a call that is only planned.
_ROOM = 2**56
_PLAIN = torch.Tensor, torch.nn.Parameter

_INTEGERS = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_REALS = _INTEGERS | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
# Not bool: some of torch's loops turn a byte of 2 into 1, and others keep it.
_DTYPES = _REALS | {torch.complex64, torch.complex128}
# torch copies these too, but lacks a kernel for some of the other ops.
_COPIED_DTYPES = _DTYPES | {torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2}
# In every other cast of a float, the bits of a NaN or of an overflow depend on which of its loops torch picks.
_EXACT_CASTS = {(source, target) for source in _INTEGERS for target in _REALS} | {(torch.bfloat16, torch.float32)}


class Choice(NamedTuple):
    why_not: str | None  # None if the call is taken
    traffic: int = 0  # the distinct bytes read, plus the bytes written
    pattern: str | None = None  # as tuning names it; a small call has none
    gpu: int | None = None  # its index
    spans: Ints = ()  # the bytes from each tensor's first element to the end of its last


_LOST = Choice("torch was faster when this card was tuned")
_OVERLAP = Choice("the two sides may overlap")


class _Seen(NamedTuple):
    """What the choice depends on, of one tensor."""

    shape: Ints
    strides: Ints
    dtype: torch.dtype
    device: torch.device
    phase: int  # its address, modulo the bytes of a vector
    means_its_bytes: bool

    @property
    def span(self) -> int:
        return (reach(self.shape, self.strides)[1] + 1) * self.dtype.itemsize

    @property
    def distinct_bytes(self) -> int:
        return prod(size for size, stride in zip(self.shape, self.strides, strict=True) if stride) * self.dtype.itemsize


def why_not(op: str, arguments: Sequence[Any], min_bytes: int = DEFAULT_MIN_BYTES) -> str | None:
    """Why `accelerate` would leave this call of an ATen op with torch, or None if it would take it.

    `op` is a name such as "copy_", and `arguments` are in the order of its schema, on any device.
    """
    return choose(op, arguments, min_bytes).why_not if op in CALLS else "an op that is not taken over"


def is_worth_a_look(op: str, arguments: Sequence[Any], min_bytes: int) -> bool:
    """Rules out most of what `choose` would, in a fraction of its time. Every call of the five ops pays for this."""
    first = arguments[0]
    if op == "cat":
        # A part may be promoted, but to no more than 8 times its size.
        return len(first) <= _MOST_PARTS and 9 * sum([x.nbytes for x in first if type(x) in _PLAIN]) >= min_bytes
    if type(first) not in _PLAIN:
        return False
    if op in ("flip", "roll"):
        return bool(2 * first.nbytes >= min_bytes)
    second = arguments[1]
    if type(second) not in _PLAIN or first.nbytes + second.nbytes < min_bytes:
        return False
    if first.dtype is not second.dtype and (second.dtype, first.dtype) not in _EXACT_CASTS:
        return False
    if op == "equal" or (strides := first.stride()) != second.stride():
        return True
    return not _is_dense_copy(first.shape, strides, second.shape, strides)


def choose(op: str, arguments: Sequence[Any], min_bytes: int) -> Choice:
    count = 2 if op in ("copy_", "equal") else 1
    tensors, seen = arguments[0] if op == "cat" else arguments[:count], []
    if not 0 < len(tensors) <= _MOST_PARTS:
        return Choice(f"no parts, or over {_MOST_PARTS}")
    for x in tensors:
        if type(x) not in _PLAIN:
            return Choice("no plain tensor")
        if is_copy_on_write(x):
            return Choice("a lazy clone")
        # The fields of `_Seen`. A plain tuple takes a third of the time to make.
        seen.append((x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % VECTOR_BYTES, means_its_bytes(x)))
    options = () if count == 2 else tuple([tuple(each) if type(each) is list else each for each in arguments[1:]])
    choice = _choose_by_layout(op, options, min_bytes, *seen)
    if choice.why_not:
        return choice
    if choice.pattern and choice.gpu is not None and tuning.tuned_for(choice.pattern, choice.gpu).lost_to_torch:
        return _LOST
    return _OVERLAP if count == 2 and _may_overlap(tensors[0], tensors[1], choice.spans) else choice


@lru_cache(CACHE_SIZE)
def _choose_by_layout(op: str, options: tuple[object, ...], min_bytes: int, *seen: tuple[Any, ...]) -> Choice:
    tensors = [_Seen(*each) for each in seen]
    device = tensors[0].device
    if not all(each.means_its_bytes for each in tensors):
        return Choice("no plain tensor")
    if any(each.device != device for each in tensors):
        return Choice("between devices")
    if any(0 in each.shape or not 0 < len(each.shape) <= _MOST_DIMS for each in tensors):
        return Choice(f"empty, or of 0 or over {_MOST_DIMS} dims")
    if op == "copy_" and _is_dense_copy(tensors[0].shape, tensors[0].strides, tensors[1].shape, tensors[1].strides):
        return Choice("dense, so already at full speed")
    for tensor in tensors:
        if tensor.dtype not in (_COPIED_DTYPES if op == "copy_" else _DTYPES):
            return Choice(f"dtype {str(tensor.dtype).removeprefix('torch.')}")
    target = reduce(torch.promote_types, (each.dtype for each in tensors)) if op == "cat" else tensors[0].dtype
    new_items = 0 if op in ("copy_", "equal") else sum(prod(each.shape) for each in tensors)
    traffic = sum(each.distinct_bytes for each in tensors) + new_items * target.itemsize
    if traffic < min_bytes:
        return Choice("too small")
    if any(each.dtype != target and (op == "equal" or (each.dtype, target) not in _EXACT_CASTS) for each in tensors):
        return Choice("a cast whose bits could differ")
    try:
        plans = _plans(op, tensors, options, CPU if device.type == CPU else "cuda:0")
    except (IndexError, TypeError, ValueError):
        return Choice("arguments that torch refuses, or a target that overlaps itself")
    if not plans:
        return Choice("nothing to read")
    pattern = tuning.pattern_of(plans[0]) if installed("triton") else None
    if pattern and _goes_item_by_item(plans[0]):
        return Choice("no faster than torch on this layout")
    return Choice(None, traffic, pattern, device.index, tuple(each.span for each in tensors))


def _goes_item_by_item(plan: Plan) -> bool:
    """That is how torch's own kernels work, and they cost the host less."""
    from tritensor._triton.scheduling import main_region
    from tritensor.kernels.patterns.general import General

    return isinstance(main_region(plan).schedule.config, General)


def _plans(op: str, tensors: list[_Seen], options: tuple[object, ...], device: str) -> list[Plan]:
    """What the call would run. Planning it also checks its dims and shapes."""
    arrays = [
        unbacked(place * _ROOM + each.phase, device, as_element(each.dtype), Layout(tuple(each.shape), each.strides))
        for place, each in enumerate(tensors, 1)
    ]
    with using(dry := DryExecutor(), dry):
        CALLS[op](*([arrays] if op == "cat" else arrays), *options)
    return dry.plans


@lru_cache(CACHE_SIZE)
def _is_dense_copy(shape: Ints, strides: Ints, source_shape: Ints, source_strides: Ints) -> bool:
    """Whether the target is one run of memory, and the source is another in the same order, or one number."""
    dims = zip(shape, strides, source_strides, strict=False)
    alike = shape == source_shape and all(size == 1 or ours == theirs for size, ours, theirs in dims)
    return (alike or reach(source_shape, source_strides) == (0, 0)) and is_dense(shape, strides)


def _may_overlap(first: torch.Tensor, second: torch.Tensor, spans: Ints) -> bool:
    meet = -spans[1] < second.data_ptr() - first.data_ptr() < spans[0]
    # Every storage on the meta device starts at address 0.
    return meet and (not first.is_meta or first.untyped_storage() is second.untyped_storage())
