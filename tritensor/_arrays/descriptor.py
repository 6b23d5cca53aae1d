"""The half of `Tensor` that touches no data: its facts and its views."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NoReturn, Self, SupportsIndex, overload

import numpy as np

from tritensor._arrays.dtypes import NUMPY_DTYPES, as_element
from tritensor._arrays.operand import Operand
from tritensor._arrays.storage import Storage
from tritensor._layout import formats, views
from tritensor._layout.arguments import IntsLike, as_int, as_ints, from_varargs, wrap_dim
from tritensor._layout.indexing import indexed
from tritensor._layout.layout import Ints, Layout, check_shape, pack, packed_offset, reach, unpack
from tritensor._plan.elements import Element
from tritensor._plan.forms import form_of


class Descriptor:
    __slots__ = ("__weakref__", "_element", "_packed", "_storage")

    _storage: Storage
    _element: Element
    _packed: bytes

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("a Tensor is made by tt.wrap(array), tt.empty(shape) or tt.empty_like(array)")

    @classmethod
    def _over(cls, storage: Storage, element: Element, packed: bytes) -> Self:
        self = object.__new__(cls)
        self._storage, self._element, self._packed = storage, element, packed
        return self

    @property
    def _layout(self) -> Layout:
        return unpack(self._packed)

    def _viewed(self, layout: Layout) -> Self:
        return self._over(self._storage, self._element, pack(*layout))

    def _operand(self) -> Operand:
        shape, strides, offset = unpack(self._packed)
        form, storage = form_of(shape, strides, self._element), self._storage
        start = offset * self._element.size
        if form.count and start + form.high > storage.nbytes():
            raise ValueError(
                f"a view of shape {shape} needs {start + form.high} bytes, but its storage now holds "
                f"{storage.nbytes()}; if it was freed or shrunk, allocate it again first"
            )
        return Operand(form, storage.address() + start, storage.device, storage.owner, storage.writable)

    # Facts

    @property
    def shape(self) -> Ints:
        return self._layout.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return NUMPY_DTYPES[self._element.name]

    @property
    def device(self) -> str:
        return self._storage.device

    @overload
    def stride(self) -> Ints: ...
    @overload
    def stride(self, dim: SupportsIndex) -> int: ...
    def stride(self, dim: SupportsIndex | None = None) -> Ints | int:
        """In elements, and signed."""
        strides = self._layout.strides
        if dim is None:
            return strides
        if not strides:
            raise IndexError(f"dim {dim} is out of range: a 0-d Tensor has no strides")
        return strides[wrap_dim(dim, len(strides))]

    def storage_offset(self) -> int:
        return packed_offset(self._packed)

    def numel(self) -> int:
        return prod(self.shape)

    def element_size(self) -> int:
        return self._element.size

    def data_ptr(self) -> int:
        """The address of the element at index (0, ..., 0), which need not be the lowest."""
        return self._storage.address() + self.storage_offset() * self._element.size

    def is_contiguous(self, memory_format: Any = "contiguous") -> bool:
        return formats.is_contiguous(*self._layout[:2], formats.as_format(memory_format))

    def is_non_overlapping_and_dense(self) -> bool:
        """Whether the elements fill one block of memory exactly once, in any order and direction."""
        return formats.is_dense(*self._layout[:2])

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d Tensor has no len(); use item()")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        shape, strides, offset = self._layout
        return (
            f"tritensor.Tensor(shape={shape}, stride={strides}, offset={offset}, "
            f"dtype={self._element.name}, device={self.device!r})"
        )

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("== and != do not compare Tensors; use tt.equal(a, b), or `is` for identity")

    __hash__ = object.__hash__
    # Makes `ndarray == tensor` ask us, and so raise too.
    __array_priority__ = 1000

    def __bool__(self) -> NoReturn:
        raise TypeError("a Tensor has no truth value; use item() for its one element, or tt.equal(a, b)")

    def __copy__(self) -> Self:
        return self._over(self._storage, self._element, self._packed)

    # Views

    def as_strided(self, size: IntsLike, stride: IntsLike, storage_offset: SupportsIndex | None = None) -> Self:
        """Any layout over this storage. Strides may be negative, and an explicit offset is absolute."""
        shape, strides = as_ints(size, "size"), as_ints(stride, "stride")
        offset = packed_offset(self._packed) if storage_offset is None else as_int(storage_offset, "storage_offset")
        if len(shape) != len(strides):
            raise ValueError(f"size {shape} and stride {strides} differ in length; give one stride a dim")
        check_shape(shape)
        if offset < 0:
            raise ValueError(f"storage_offset {offset} is negative; it counts from the start of the storage")
        if 0 not in shape:
            low, high = reach(shape, strides)
            held = self._storage.nbytes() // self._element.size
            if offset + low < 0 or offset + high >= held:
                raise ValueError(
                    f"size {shape}, stride {strides} and offset {offset} reach elements {offset + low} to "
                    f"{offset + high}; keep within the storage, which holds {held}"
                )
        return self._over(self._storage, self._element, pack(shape, strides, offset))

    def as_strided_(self, size: IntsLike, stride: IntsLike, storage_offset: SupportsIndex | None = None) -> Self:
        self._packed = self.as_strided(size, stride, storage_offset)._packed
        return self

    def flipped(self, *args: IntsLike, dims: IntsLike | None = None) -> Self:
        """A view with `dims` reversed. `flip` makes a copy."""
        return self._viewed(views.flipped(self._layout, from_varargs(args, "dims", dims)))

    def __getitem__(self, key: Any) -> Self:
        return self._viewed(indexed(self._layout, key))

    def permute(self, *args: IntsLike, dims: IntsLike | None = None) -> Self:
        return self._viewed(views.permute(self._layout, from_varargs(args, "dims", dims)))

    def transpose(self, dim0: SupportsIndex, dim1: SupportsIndex) -> Self:
        return self._viewed(views.transpose(self._layout, as_int(dim0, "dim0"), as_int(dim1, "dim1")))

    @property
    def mT(self) -> Self:
        if self.ndim == 1:
            raise ValueError(f"mT swaps the last two dims, but shape {self.shape} has one; unsqueeze first")
        return self.transpose(-2, -1) if self.ndim else self.__copy__()

    def narrow(self, dim: SupportsIndex, start: SupportsIndex, length: SupportsIndex) -> Self:
        numbers = as_int(dim, "dim"), as_int(start, "start"), as_int(length, "length")
        return self._viewed(views.narrow(self._layout, *numbers))

    def expand(self, *args: IntsLike, size: IntsLike | None = None) -> Self:
        return self._viewed(views.expand(self._layout, from_varargs(args, "size", size)))

    def view(self, *shape: Any, size: IntsLike | None = None, dtype: Any = None) -> Self:
        """`view(*shape)` gives the same elements another shape; `view(dtype)` gives the same bytes another dtype."""
        layout = self._layout
        if dtype is None and len(shape) == 1 and _names_a_dtype(shape[0]):
            dtype, shape = shape[0], ()
        if dtype is not None:
            if shape or size is not None:
                raise TypeError(f"view takes a shape or a dtype, not both {shape or size} and {dtype!r}")
            element = as_element(dtype)
            layout = views.reinterpreted(layout, self._element.size, element.size)
            return self._over(self._storage, element, pack(*layout))
        sizes = views.infer_shape(from_varargs(shape, "size", size), prod(layout.shape))
        reshaped = views.reshaped(layout, sizes)
        if reshaped is None:
            raise ValueError(
                f"shape {layout.shape} with strides {layout.strides} has no view of shape {sizes}; use reshape()"
            )
        return self._viewed(reshaped)

    def squeeze(self, dim: IntsLike | None = None, *more: SupportsIndex) -> Self:
        dims = None if dim is None else from_varargs((dim, *more), "dim")
        return self._viewed(views.squeeze(self._layout, dims))

    def unsqueeze(self, dim: SupportsIndex) -> Self:
        return self._viewed(views.unsqueeze(self._layout, as_int(dim, "dim")))


def _names_a_dtype(value: Any) -> bool:
    return isinstance(value, str | type) or not isinstance(value, SupportsIndex | Sequence)
