"""NumPy arrays as operands."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tritensor._arrays.devices import CPU
from tritensor._arrays.dtypes import NUMPY_DTYPES, as_element
from tritensor._arrays.operand import Operand
from tritensor._layout.layout import Ints
from tritensor._plan.elements import Element
from tritensor._plan.forms import CACHE_SIZE, Form, form_of


def describe(array: NDArray[Any], allow_recorded: bool) -> Operand:
    form = _form(array.shape, array.strides, as_element(array.dtype))
    # `flags.writeable` would warn about the results of `broadcast_arrays`, even as inputs.
    address, read_only = array.__array_interface__["data"]
    return Operand(form, address, CPU, array, not read_only)


def allocate(form: Form, like: NDArray[Any], device: str) -> tuple[NDArray[Any], Operand]:
    element = form.element
    strides = tuple(stride * element.size for stride in form.strides) if form.count else None
    array: NDArray[Any] = np.ndarray(form.shape, NUMPY_DTYPES[element.name], strides=strides)
    return array, Operand(form, array.ctypes.data, CPU, array)


@lru_cache(CACHE_SIZE)
def _form(shape: Ints, byte_strides: Ints, element: Element) -> Form:
    if 0 not in shape and any(size > 1 and step % element.size for size, step in zip(shape, byte_strides, strict=True)):
        raise ValueError(
            f"strides of {byte_strides} bytes are no multiple of the item size, {element.size}; pass a .copy()"
        )
    return form_of(shape, tuple(step // element.size for step in byte_strides), element)
