"""An operand is an array of any kind, reduced to what an op needs for the length of one call."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tritensor._arrays.dtypes import NUMPY_DTYPES
from tritensor._layout.layout import Ints
from tritensor._plan.elements import ELEMENTS, WORDS, Element
from tritensor._plan.forms import Form, expanded_form, flipped_form, form_of
from tritensor._plan.walk import VECTOR_BYTES, Placed


@dataclass(slots=True)
class Operand:
    form: Form
    address: int  # of the element at index (0, ..., 0)
    device: str
    owner: Any  # keeps the memory alive
    writable: bool = True

    @property
    def placed(self) -> Placed:
        """What the planner needs to know."""
        return self.form, self.address % VECTOR_BYTES

    def seen_as(self, form: Form, distance: int = 0) -> "Operand":
        return Operand(form, self.address + distance, self.device, self.owner, self.writable)

    def flipped(self, dims: Ints) -> "Operand":
        return self.seen_as(*flipped_form(self.form, dims))

    def expanded(self, shape: Ints) -> "Operand":
        return self if self.form.shape == shape else self.seen_as(expanded_form(self.form, shape))

    def box(self, corner: Ints, shape: Ints) -> "Operand":
        """The part of this shape that starts at index `corner`."""
        form = self.form
        items = sum(index * stride for index, stride in zip(corner, form.strides, strict=True))
        return self.seen_as(form_of(shape, form.strides, form.element), items * form.element.size)

    def span(self) -> "Operand":
        """Every byte from the lowest element to the highest."""
        form = self.form
        return self.seen_as(form_of((form.high - form.low,), (1,), ELEMENTS["uint8"]), form.low)

    def ndarray(self) -> NDArray[Any]:
        """A NumPy view. For GPU memory it only carries the address and layout, and must not be read."""
        return self.ndarray_at(0, self.form.shape, self.form.strides, self.form.element)

    def ndarray_at(self, distance: int, shape: Ints, strides: Ints, element: Element) -> NDArray[Any]:
        dtype = NUMPY_DTYPES[element.name]
        if 0 in shape:
            return np.empty(shape, dtype)
        interface = {
            "version": 3,
            "data": (self.address + distance, not self.writable),
            "shape": shape,
            # A stride that is never used may be too long to count in bytes.
            "strides": tuple(0 if abs(stride) >> 58 else stride * element.size for stride in strides),
            # The interface cannot name the narrow floats, and a void type crashes NumPy 2.1.
            "typestr": NUMPY_DTYPES[WORDS[element.size].name].str,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner)).view(dtype)
