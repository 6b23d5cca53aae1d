"""torch tensors as operands."""

from functools import lru_cache
from typing import Any

import torch

from tritensor._arrays.devices import CPU
from tritensor._arrays.dtypes import as_element
from tritensor._arrays.operand import Operand
from tritensor._arrays.torch_internals import is_recorded
from tritensor._layout.layout import Ints
from tritensor._plan.elements import ELEMENTS, WITH_LAZY_BITS
from tritensor._plan.forms import CACHE_SIZE, Form, form_of

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in ELEMENTS}


def describe(tensor: torch.Tensor, allow_recorded: bool) -> Operand:
    if not allow_recorded and is_recorded(tensor):
        refuse_recorded(tensor)
    try:
        shape, strides, address, held = (
            tensor.shape,
            tensor.stride(),
            tensor.data_ptr(),
            tensor.untyped_storage().nbytes(),
        )
    except RuntimeError as error:
        check_strided(tensor)
        raise ValueError(f"this tensor has no memory of its own, as inside torch.func: {error}") from None
    form, device = facts(shape, strides, tensor.dtype, tensor.is_conj(), tensor.is_neg(), tensor.device)
    needed = tensor.storage_offset() * form.element.size + form.high
    if form.count and (needed > held or not address):
        raise ValueError(
            f"a tensor of shape {form.shape} needs {needed} bytes, but its storage holds {held if address else 0}; "
            "if it was freed or shrunk, allocate it again first"
        )
    return Operand(form, address, device, tensor)


def describe_once_arrived(pending: Any, allow_recorded: bool) -> Operand:
    if not allow_recorded and is_recorded(pending):
        refuse_recorded(pending)
    return describe(pending.wait(), True)


def allocate(form: Form, like: torch.Tensor, device: str) -> tuple[torch.Tensor, Operand]:
    tensor = like.new_empty_strided(form.shape, form.strides, dtype=TORCH_DTYPES[form.element.name])
    return tensor, Operand(form, tensor.data_ptr(), device, tensor)


@lru_cache(CACHE_SIZE)
def facts(
    shape: Ints, strides: Ints, dtype: torch.dtype, conj: bool, neg: bool, device: torch.device
) -> tuple[Form, str]:
    if device.type not in (CPU, "cuda"):
        raise ValueError(f"device '{device}' is not supported; use a CPU, CUDA or ROCm tensor")
    element = WITH_LAZY_BITS[as_element(dtype), conj, neg]
    return form_of(shape, strides, element), CPU if device.type == CPU else str(device)


def check_strided(tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"a {kind} tensor has no strides to follow; make it dense first") from None


def refuse_recorded(tensor: torch.Tensor) -> None:
    raise ValueError(
        f"autograd is recording a tensor of shape {tuple(tensor.shape)}, and cannot follow it through out=, NumPy or "
        "a tt.Tensor; use torch tensors and no out=, pass .detach(), or call under torch.no_grad()"
    )


def note_write(tensor: Any) -> None:
    """Lets autograd notice that a tensor it saved has changed."""
    torch.autograd.graph.increment_version((tensor,))
