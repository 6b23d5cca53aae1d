"""The pickle format of a `Tensor`. Stored pickles name `restore` in this module, so neither may move.

Version 1: (1, dtype name, shape, dense strides, device, the elements' little-endian bytes in memory order).
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from tritensor._arrays import devices, kinds
from tritensor._arrays.dtypes import as_element
from tritensor._arrays.operand import Operand
from tritensor._layout import formats
from tritensor._ops.transfer import assign
from tritensor._ops.writing import dense_form, scratch
from tritensor._plan.forms import form_of

if TYPE_CHECKING:
    from tritensor._ops.tensor import Tensor

VERSION = 1


def host_copy(source: Operand) -> Operand:
    """Packed as `clone` would. Unlike `numpy()`, it leaves a torch storage resizable."""
    copy = scratch(dense_form(source.form, source.form.element, formats.PRESERVE), devices.CPU)
    assign(source, copy)
    return copy


def reduce(source: Operand) -> tuple[Any, ...]:
    copy = host_copy(source)
    form = copy.form
    return restore, (VERSION, form.element.name, form.shape, form.strides, source.device, copy.owner.tobytes())


def restore(version: int, *fields: Any) -> "Tensor":
    from tritensor._ops.tensor import Tensor

    if version != VERSION:
        raise ValueError(f"this Tensor was pickled in format {version!r}, and we read {VERSION}; upgrade tritensor")
    dtype, shape, strides, device, data = fields
    form = form_of(shape, strides, as_element(dtype))
    if form.low or form.high != len(data) or not formats.is_dense(shape, strides):
        raise ValueError(f"damaged pickle: {len(data)} bytes do not fit {dtype} of shape {shape}, strides {strides}")
    tensor = kinds.new_descriptor(Tensor, form, devices.as_device(device))
    assign(kinds.describe(np.frombuffer(data, np.uint8)), tensor._operand().span())
    return tensor
