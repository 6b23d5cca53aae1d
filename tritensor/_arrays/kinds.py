"""The three kinds of array, behind one set of functions."""

import sys
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

import numpy as np

from tritensor._arrays import dlpack, numpy_arrays
from tritensor._arrays.descriptor import Descriptor
from tritensor._arrays.operand import Operand
from tritensor._arrays.storage import FixedStorage, OwnedStorage, Storage, TorchStorage
from tritensor._layout.layout import pack
from tritensor._optional import require
from tritensor._plan.forms import Form

D = TypeVar("D", bound=Descriptor)


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: Any) -> bool:
    return isinstance(value, Descriptor | np.ndarray) or is_torch(value)


@cache
def torch_tensors() -> Any:
    require("torch")
    return import_module("tritensor._arrays.torch_tensors")


def describe(array: Any, *, allow_recorded: bool = False) -> Operand:
    """`allow_recorded` is for callers whose result has no gradient to lose."""
    if is_torch(array):
        interop = torch_tensors()
        operand: Operand = interop.describe(array)
        if not allow_recorded:
            interop.refuse_recorded(array)
        return operand
    if isinstance(array, Descriptor):
        return array._operand()
    if isinstance(array, np.ndarray):
        return numpy_arrays.describe(array)
    raise TypeError(
        f"expected a torch.Tensor, numpy.ndarray or tritensor.Tensor, not {type(array).__name__}; "
        "convert it with np.asarray, or with tt.wrap if it speaks DLPack"
    )


def allocate_like(array: Any, form: Form, device: str) -> tuple[Any, Operand]:
    """New memory for a dense form, as the same kind of array, on the same device."""
    if isinstance(array, Descriptor):
        result = new_descriptor(type(array), form, device)
        return result, result._operand()
    is_numpy = isinstance(array, np.ndarray)
    operand = numpy_arrays.allocate(form) if is_numpy else torch_tensors().allocate(form, array, device)
    return operand.owner, operand


def allocate_scratch(form: Form, device: str) -> Operand:
    storage = OwnedStorage(form.high, device)
    return Operand(form, storage.address(), device, storage.owner)


def new_descriptor(kind: type[D], form: Form, device: str) -> D:
    packed = pack(form.shape, form.strides, 0)
    return kind._over(OwnedStorage(form.high, device), form.element, packed)


def borrow(kind: type[D], source: Any) -> D:
    """A descriptor over the memory of an array or a DLPack producer."""
    if isinstance(source, Descriptor):
        return kind._over(source._storage, source._element, source._packed)
    if is_array(source):
        operand = describe(source)
    elif hasattr(source, "__dlpack__") and hasattr(source, "__dlpack_device__"):
        operand = dlpack.describe(source)
    else:
        raise TypeError(f"cannot wrap a {type(source).__name__}: pass an array or a DLPack producer")

    form, element = operand.form, operand.form.element
    if element.conj or element.neg:
        bit = "conj" if element.conj else "neg"
        raise ValueError(f"this tensor's lazy {bit} bit is not in its memory; call .resolve_{bit}() first")
    storage: Storage
    if is_torch(source):
        storage, offset = TorchStorage(source, operand.device), source.storage_offset()
    else:
        lowest, nbytes = operand.address + form.low, form.high - form.low
        storage = FixedStorage(operand.owner, operand.device, operand.writable, lowest, nbytes)
        offset = -form.low // element.size
    return kind._over(storage, element, pack(form.shape, form.strides, offset))


def note_write(operand: Operand) -> None:
    if is_torch(operand.owner):
        torch_tensors().note_write(operand.owner)
