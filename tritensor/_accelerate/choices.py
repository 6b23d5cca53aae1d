"""Which of torch's calls `accelerate` takes. Nothing here reads or writes a tensor's memory.

A call is taken only where torch's result is known to the bit, and its errors cannot arise. The reasons for leaving
one with torch are written for users, who see them in `tritensor record`.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch

from tritensor._layout.formats import is_dense
from tritensor._layout.layout import Ints, reach
from tritensor._layout.overlap import overlaps_itself
from tritensor._plan.forms import CACHE_SIZE

OPS = ("copy_", "flip", "roll", "cat", "equal")
# An estimate: an H100 moves this much in a few microseconds, so below it the host's time decides, and torch's is less.
DEFAULT_MIN_BYTES = 8 * 2**20

# torch's GPU kernels refuse more dims than this on ROCm.
_MOST_DIMS = 16
# Each part costs host time in Python, where torch joins dozens in one launch.
_MOST_PARTS = 8

_INTEGERS = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_REALS = _INTEGERS | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
# Not bool: some of torch's loops turn a byte of 2 into 1, and others keep it.
_DTYPES = _REALS | {torch.complex64, torch.complex128}
# torch copies these, but lacks a kernel for some of the other ops.
_ONLY_COPIED = {torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2}
# In every other cast of a float, the bits of a NaN or of an overflow depend on which of its loops torch picks.
_EXACT_CASTS = {(source, target) for source in _INTEGERS for target in _REALS} | {(torch.bfloat16, torch.float32)}


class Seen(NamedTuple):
    """What the choice depends on, of one tensor."""

    shape: Ints
    strides: Ints
    dtype: torch.dtype

    @property
    def distinct_bytes(self) -> int:
        return prod(size for size, stride in zip(self.shape, self.strides, strict=True) if stride) * self.dtype.itemsize


def why_not(op: str, arguments: Sequence[Any], min_bytes: int = DEFAULT_MIN_BYTES) -> str | None:
    """Why `accelerate` would leave this call of an ATen op with torch, or None if it would take it.

    `op` is a name such as "copy_", and `arguments` are in the order of its schema, on any device.
    """
    if op not in OPS:
        return "an op that is not taken over"
    tensors = arguments[0] if op == "cat" else arguments[: 2 if op in ("copy_", "equal") else 1]
    for tensor in tensors:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            return "no plain tensor"
        if tensor.is_conj() or tensor.is_neg():
            return "a lazy conj or neg bit"
        if tensor.device != tensors[0].device:
            return "between devices"
    seen = tuple(Seen(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors)
    reason = _why_not_these_layouts(op, seen, min_bytes)
    if reason is None and op in ("copy_", "equal") and _may_overlap(*tensors):
        return "the two sides may overlap"
    return reason


@lru_cache(CACHE_SIZE)
def _why_not_these_layouts(op: str, tensors: tuple[Seen, ...], min_bytes: int) -> str | None:
    first, *others = tensors
    if any(0 in tensor.shape or len(tensor.shape) > _MOST_DIMS for tensor in tensors):
        return f"empty, or over {_MOST_DIMS} dims"
    if op == "copy_" and _is_dense_copy(*tensors):
        return "dense, so already at full speed"
    if _traffic(op, tensors) < min_bytes:
        return "too small"
    if len(tensors) > _MOST_PARTS:
        return f"over {_MOST_PARTS} parts"
    for tensor in tensors:
        if tensor.dtype not in (_DTYPES | _ONLY_COPIED if op == "copy_" else _DTYPES):
            return f"dtype {str(tensor.dtype).removeprefix('torch.')}"
    target = _target_dtype(op, tensors)
    if any(each.dtype != target and (op == "equal" or (each.dtype, target) not in _EXACT_CASTS) for each in tensors):
        return "a cast whose bits could differ"
    if op == "copy_" and overlaps_itself(first.shape, first.strides) is not False:
        return "the target overlaps itself"
    if op == "equal" and first.shape != others[0].shape:
        return "other shapes, so nothing to read"
    return None


def _is_dense_copy(target: Seen, source: Seen) -> bool:
    """Whether both sides are one run of memory in the same order, or the source is one number."""
    dims = zip(target.shape, target.strides, source.strides, strict=False)
    alike = target.shape == source.shape and all(size == 1 or ours == theirs for size, ours, theirs in dims)
    return (alike or source.distinct_bytes == source.dtype.itemsize) and is_dense(target.shape, target.strides)


def _target_dtype(op: str, tensors: tuple[Seen, ...]) -> torch.dtype:
    dtype = tensors[0].dtype
    for tensor in tensors if op == "cat" else ():
        dtype = torch.promote_types(dtype, tensor.dtype)
    return dtype


def _traffic(op: str, tensors: tuple[Seen, ...]) -> int:
    """The distinct bytes read, plus the bytes written."""
    new_items = 0 if op in ("copy_", "equal") else sum(prod(tensor.shape) for tensor in tensors)
    return sum(tensor.distinct_bytes for tensor in tensors) + new_items * max(each.dtype.itemsize for each in tensors)


def _may_overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    # Every storage on the meta device starts at address 0.
    if first.is_meta and first.untyped_storage() is not second.untyped_storage():
        return False
    return first.data_ptr() < _end(second) and second.data_ptr() < _end(first)


def _end(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() + (reach(tensor.shape, tensor.stride())[1] + 1) * tensor.itemsize
