"""`Tensor`, and the functions that make one."""

from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from tritensor._arrays import devices, exports, kinds
from tritensor._arrays.descriptor import Descriptor
from tritensor._arrays.dtypes import as_element
from tritensor._arrays.operand import Operand
from tritensor._arrays.storage import OwnedStorage
from tritensor._comparing import equal as equality
from tritensor._layout import formats, views
from tritensor._layout.arguments import IntsLike, as_ints, from_varargs
from tritensor._layout.layout import Ints, check_shape, pack
from tritensor._ops import moves, pickling
from tritensor._ops.transfer import assign
from tritensor._ops.untraced import untraced
from tritensor._ops.writing import dense_form, run_copy
from tritensor._plan.elements import ELEMENTS, Element, check_cast
from tritensor._plan.forms import form_of

if TYPE_CHECKING:
    import torch as pytorch

Array = TypeVar("Array")


class Tensor(Descriptor):
    """A view of host or GPU memory with signed strides. Methods have torch's meaning.

    Make one with `wrap`, `empty` or `empty_like`.
    """

    __slots__ = ()
    __module__ = "tritensor"

    # Metadata in place

    def resize_(self, *shape: IntsLike, memory_format: Any = None) -> Self:
        """Restrides from the current offset, moving no data. Memory that tritensor allocated grows to fit."""
        sizes = from_varargs(shape, "shape")
        check_shape(sizes)
        if memory_format is None and sizes == self.shape:
            return self
        name = formats.CONTIGUOUS if memory_format is None else formats.as_format(memory_format)
        return self._restride(sizes, formats.format_strides(sizes, name))

    def resize_as_(self, template: Any, *, memory_format: Any = None) -> Self:
        """As `resize_` to the template's shape. Here "preserve" follows the template's strides."""
        form = kinds.describe(template, allow_recorded=True).form
        if memory_format is None or formats.as_format(memory_format) != formats.PRESERVE:
            return self.resize_(form.shape, memory_format=memory_format)
        return self._restride(form.shape, formats.template_strides(form.shape, form.strides))

    @untraced
    def _restride(self, shape: Ints, strides: Ints) -> Self:
        storage, offset = self._storage, self.storage_offset()
        form, packed = form_of(shape, strides, self._element), pack(shape, strides, offset)
        needed, held = offset * self._element.size + form.high, storage.nbytes()
        if form.count and needed > held:
            if not isinstance(storage, OwnedStorage):
                raise ValueError(
                    f"shape {shape} at offset {offset} needs {needed} bytes, but the borrowed memory holds {held} "
                    "and cannot grow; resize a clone()"
                )
            larger, contents = OwnedStorage(needed, storage.device), form_of((held,), (1,), ELEMENTS["uint8"])
            run_copy(*(Operand(contents, side.address(), side.device, side.owner) for side in (storage, larger)))
            storage.take_over(larger)
        self._packed = packed
        return self

    # Moves

    @untraced
    def flip(self, *args: IntsLike, dims: IntsLike | None = None) -> Self:
        """A reversed copy, as in torch. `flipped` gives a view."""
        return cast(Self, moves.into_new(self, from_varargs(args, "dims", dims), None, formats.PRESERVE))

    @untraced
    def flip_(self, *args: IntsLike, dims: IntsLike | None = None) -> Self:
        """Reverses the data in place, with no full-size temporary."""
        moves.flip_in_place(self._operand(), from_varargs(args, "dims", dims))
        return self

    @untraced
    def clone(self, *, memory_format: Any = "preserve") -> Self:
        return cast(Self, moves.into_new(self, (), None, memory_format))

    @untraced
    def contiguous(self, memory_format: Any = "contiguous") -> Self:
        return cast(Self, moves.contiguous(self, memory_format))

    def reshape(self, *args: IntsLike, shape: IntsLike | None = None) -> Self:
        """A view where strides allow one, else a copy."""
        sizes = views.infer_shape(from_varargs(args, "shape", shape), self.numel())
        layout = views.reshaped(self._layout, sizes)
        return self.contiguous().view(sizes) if layout is None else self._viewed(layout)

    @untraced
    def to(
        self,
        *args: Any,
        dtype: Any = None,
        device: Any = None,
        memory_format: Any = "preserve",
        copy: bool = False,
        non_blocking: bool = False,
    ) -> Self:
        """Takes a dtype, a device, both, or an array to match. Gives `self` if nothing would change.

        A transfer between devices always blocks.
        """
        # As in torch, `non_blocking` and `copy` may follow by position.
        flags = [value for value in args if isinstance(value, bool)]
        copy = copy or flags[1:2] == [True]
        element, device = _destination(args[: len(args) - len(flags[:2])], dtype, device)
        element, device, name = element or self._element, device or self.device, formats.as_format(memory_format)
        source = self._operand()
        form = dense_form(source.form, element, name)
        unchanged = (element, device) == (self._element, self.device)
        if unchanged and not copy and (name == formats.PRESERVE or self.is_contiguous(name)):
            return self
        check_cast(self._element, element)
        result = kinds.new_descriptor(type(self), form, device)
        assign(source, result._operand())
        return result

    @untraced
    def copy_(self, src: Any, non_blocking: bool = False) -> Self:
        """Writes an array from any device, or a number, broadcast and cast, as if it were read first."""
        assign(_source(src, self._element), self._operand())
        return self

    @untraced
    def __setitem__(self, key: Any, src: Any) -> None:
        target, source = self[key]._operand(), _source(src, self._element)
        form = source.form
        # As in torch and NumPy, the source may have extra leading dims of size 1.
        extra = len(form.shape) - len(target.form.shape)
        if extra > 0 and set(form.shape[:extra]) == {1}:
            source = source.seen_as(form_of(form.shape[extra:], form.strides[extra:], form.element))
        assign(source, target)

    @untraced
    def equal(self, other: Any, *, equal_nan: bool = False, bitwise: bool = False) -> bool:
        return cast(bool, equality.equal(self, other, equal_nan, bitwise))

    # Export

    @untraced
    def numpy(self) -> NDArray[Any]:
        """A view of host memory. As in torch, a torch storage can never be resized afterwards."""
        return exports.to_numpy(self._operand())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    @untraced
    def torch(self) -> "pytorch.Tensor":
        """A view. torch has no negative strides and no read-only tensors."""
        return exports.to_torch(self._operand())

    @classmethod
    def __torch_function__(cls, function: Any, *details: Any, **named: Any) -> NoReturn:
        """torch's own message would say that it expected a Tensor, and got a Tensor."""
        name = getattr(function, "__name__", function)
        raise TypeError(f"torch's {name} takes no tritensor.Tensor; pass its .torch()")

    @untraced
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"cannot export memory on {self.device!r} to DLPack device {dl_device}; call to() first")
        return exports.to_capsule((self.clone() if copy else self)._operand(), stream, max_version)

    def __dlpack_device__(self) -> tuple[int, int]:
        return exports.dlpack_device(self.device)

    @untraced
    def tolist(self) -> Any:
        source = self._operand()
        return (source if source.device == devices.CPU else pickling.host_copy(source)).ndarray().tolist()

    def item(self) -> Any:
        if self.numel() != 1:
            raise ValueError(f"item() needs one element, but shape {self.shape} has {self.numel()}; use tolist()")
        return self.squeeze().tolist()

    @untraced
    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce(self._operand())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.clone()


@untraced
def wrap(obj: Any) -> Tensor:
    """A `Tensor` over the memory of an array or of any DLPack producer. It never copies."""
    return kinds.borrow(Tensor, obj)


@untraced
def empty(shape: IntsLike, *, dtype: Any = "float32", device: Any = "cpu", memory_format: Any = "contiguous") -> Tensor:
    """New, uninitialised memory. On a GPU it comes from torch's allocator."""
    sizes = as_ints(shape, "shape")
    form = form_of(sizes, formats.format_strides(sizes, formats.as_format(memory_format)), as_element(dtype))
    return kinds.new_descriptor(Tensor, form, devices.as_device(device))


@untraced
def empty_like(x: Array, *, dtype: Any = None, memory_format: Any = "preserve") -> Array:
    """New, uninitialised memory with the kind, shape and device of `x`."""
    like = kinds.describe(x, allow_recorded=True)
    element = like.form.element.plain if dtype is None else as_element(dtype)
    form = dense_form(like.form, element, formats.as_format(memory_format))
    result: Array = kinds.kind_of(type(x)).allocate(form, x, like.device)[0]
    return result


def _destination(args: tuple[Any, ...], dtype: Any, device: Any) -> tuple[Element | None, str | None]:
    """Sorts the positional arguments of `to` into a dtype and a device."""
    dtypes, places = [] if dtype is None else [dtype], [] if device is None else [device]
    for value in args:
        if kinds.is_array(value):
            other = kinds.describe(value, allow_recorded=True)
            dtypes.append(other.form.element.name)
            places.append(other.device)
        elif type(value) is int or type(value).__name__ == "device" or _is_device_name(value):
            places.append(value)
        else:
            dtypes.append(value)
    if len(dtypes) > 1 or len(places) > 1:
        raise TypeError(f"to() takes at most one dtype and one device, but got dtypes {dtypes} and devices {places}")
    return as_element(dtypes[0]) if dtypes else None, devices.as_device(places[0]) if places else None


def _is_device_name(value: Any) -> bool:
    """Any string that does not look like a dtype, so that a misspelling of either gets the right error."""
    dtype_words = ("int", "float", "complex", "bool", "half", "double", "long", "fp", "bf")
    return isinstance(value, str) and not any(word in value for word in dtype_words)


def _source(value: Any, element: Element) -> Operand:
    if not isinstance(value, int | float | complex | np.generic):
        return kinds.describe(value)
    if type(value) is int and element.kind in ("int", "uint"):
        limits = np.iinfo(element.name)
        # torch lets a negative number wrap into an unsigned dtype.
        if not (limits.min or -limits.max) <= value <= limits.max:
            raise ValueError(f"{value} does not fit {element.name}; use {limits.min} to {limits.max}")
    elif type(value) is int and abs(value) >> 63:
        value = float(value)
    return kinds.describe(np.asarray(value))
