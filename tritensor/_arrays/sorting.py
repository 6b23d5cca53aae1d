"""Sorting an index, for `Executor.sort`. A value that names no row stays one, but may change."""

from typing import TYPE_CHECKING

import numpy as np

from tritensor._arrays import kinds
from tritensor._arrays.exports import to_torch
from tritensor._arrays.operand import Operand
from tritensor._plan.elements import Element

if TYPE_CHECKING:
    import torch


def with_numpy(index: Operand, size: int, element: Element) -> list[Operand]:
    values = -index.ndarray() if index.form.element.neg else index.ndarray()
    keys = values.astype(np.int64).clip(-1, size).astype(element.name, order="C")
    order = np.argsort(keys, kind="stable").astype(np.int64, copy=False)
    return [kinds.describe(np.take_along_axis(keys, order, -1)), kinds.describe(order)]


def with_torch(index: Operand, size: int, element: Element) -> list[Operand]:
    """On the index's device, with no wait."""
    keys, dtype = _as_tensor(index), kinds.torch_tensors().TORCH_DTYPES[element.name]
    if keys.dtype != dtype:
        # A radix sort of int32 makes half the passes.
        keys = (keys.clamp(-1, size) if element.size == 4 else keys).to(dtype)
    return [kinds.describe(each) for each in keys.contiguous().sort(stable=True)]


def _as_tensor(index: Operand) -> "torch.Tensor":
    """torch has no negative strides and no read-only tensors, and nothing here writes."""
    form = index.form
    forwards = Operand.at(
        index.address + form.low, form.shape, tuple(map(abs, form.strides)), form.element, form.device, index.owner
    )
    tensor = to_torch(forwards)
    if form.low:
        tensor = tensor.flip([dim for dim, stride in enumerate(form.strides) if stride < 0])
    return -tensor if form.element.neg else tensor
