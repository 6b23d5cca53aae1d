"""The three kinds of array, behind one set of functions."""

import sys
from collections.abc import Callable
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, NamedTuple, NoReturn, TypeVar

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


def dtensors_exist() -> bool:
    return "torch.distributed.tensor" in sys.modules


def is_dtensor(value: Any) -> bool:
    return dtensors_exist() and isinstance(value, sys.modules["torch.distributed.tensor"].DTensor)


def is_array(value: Any) -> bool:
    return isinstance(value, Descriptor | np.ndarray) or is_torch(value)


@cache
def torch_tensors() -> Any:
    require("torch")
    return import_module("tritensor._arrays.torch_tensors")


@cache
def torch_internals() -> Any:
    return import_module("tritensor._arrays.torch_internals")


class Kind(NamedTuple):
    """How one kind of array becomes an operand, and how a new one like it is made."""

    # The bool lets through a tensor that autograd is recording, for callers with no gradient to lose.
    describe: Callable[[Any, bool], Operand]
    # For a dense form, on the same device as the array that is given.
    allocate: Callable[[Form, Any, str], tuple[Any, Operand]]


def describe(array: Any, *, allow_recorded: bool = False) -> Operand:
    return kind_of(type(array)).describe(array, allow_recorded)


def _find_kind(cls: type) -> Kind:
    torch = sys.modules.get("torch")
    if issubclass(cls, Descriptor):
        return Kind(lambda tensor, _: tensor._operand(), _allocate_descriptor)
    if cls in (np.ndarray, np.memmap):
        return Kind(numpy_arrays.describe, numpy_arrays.allocate)
    if torch is not None and cls in (torch.Tensor, torch.nn.Parameter):
        return Kind(torch_tensors().describe, torch_tensors().allocate)
    if torch is not None and torch_internals().is_pending_type(cls):
        return Kind(torch_tensors().describe_once_arrived, torch_tensors().allocate)
    if issubclass(cls, np.ndarray) or (torch is not None and issubclass(cls, torch.Tensor)):
        refuse_subclass(cls)
    raise TypeError(
        f"expected a torch.Tensor, numpy.ndarray or tritensor.Tensor, not {cls.__name__}; "
        "convert it with np.asarray, or with tt.wrap if it speaks DLPack"
    )


def refuse_subclass(cls: type) -> NoReturn:
    cure = "its .to_local() or .full_tensor()" if cls.__name__ == "DTensor" else "a plain ndarray or torch.Tensor"
    raise TypeError(f"the subclass {cls.__name__} may mean more than its memory; pass {cure}")


kind_of: Callable[[type], Kind] = lru_cache(64)(_find_kind)


def _allocate_descriptor(form: Form, like: Descriptor, device: str) -> tuple[Descriptor, Operand]:
    result = new_descriptor(type(like), form, device)
    return result, result._operand()


def allocate_scratch(form: Form, device: str) -> Operand:
    storage = OwnedStorage(form.high, device)
    return Operand(form, storage.address(), device, storage.owner)


def new_descriptor(cls: type[D], form: Form, device: str) -> D:
    packed = pack(form.shape, form.strides, 0)
    return cls._over(OwnedStorage(form.high, device), form.element, packed)


def borrow(cls: type[D], source: Any) -> D:
    """A descriptor over the memory of an array or a DLPack producer."""
    if isinstance(source, Descriptor):
        return cls._over(source._storage, source._element, source._packed)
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
        storage, offset = TorchStorage(operand.owner, operand.device), operand.owner.storage_offset()
    else:
        lowest, nbytes = operand.address + form.low, form.high - form.low
        storage = FixedStorage(operand.owner, operand.device, operand.writable, lowest, nbytes)
        offset = -form.low // element.size
    return cls._over(storage, element, pack(form.shape, form.strides, offset))


def note_write(operand: Operand) -> None:
    if is_torch(operand.owner):
        torch_tensors().note_write(operand.owner)
