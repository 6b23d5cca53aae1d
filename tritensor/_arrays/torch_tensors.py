"""torch tensors as operands. Every use of torch's private API is here."""

from typing import Any

import torch
from torch.autograd import forward_ad

from tritensor._arrays.devices import CPU
from tritensor._arrays.dtypes import as_element
from tritensor._arrays.operand import Operand
from tritensor._plan.elements import ELEMENTS, with_lazy_bits
from tritensor._plan.forms import Form, form_of

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in ELEMENTS}
KNOWN_TYPES = (torch.Tensor, torch.nn.Parameter)


def describe(tensor: torch.Tensor) -> Operand:
    if type(tensor) not in KNOWN_TYPES:
        raise TypeError(f"the tensor subclass {type(tensor).__name__} is not supported; pass a plain torch.Tensor")
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"a {kind} tensor has no strides to follow; make it dense first")
    element = as_element(tensor.dtype)
    if tensor.is_conj() or tensor.is_neg():
        element = with_lazy_bits(element, tensor.is_conj(), tensor.is_neg())
    if tensor.is_cuda:
        device = f"cuda:{tensor.get_device()}"
    elif tensor.is_cpu:
        device = CPU
    else:
        raise ValueError(f"device '{tensor.device}' is not supported; use a CPU, CUDA or ROCm tensor")

    form = form_of(tensor.shape, tensor.stride(), element)
    try:
        address, held = tensor.data_ptr(), tensor.untyped_storage().nbytes()
    except RuntimeError as error:
        raise ValueError(f"this tensor has no memory of its own, as inside torch.func: {error}") from None
    needed = tensor.storage_offset() * element.size + form.high
    if form.count and (needed > held or not address):
        raise ValueError(
            f"a tensor of shape {form.shape} needs {needed} bytes, but its storage holds {held if address else 0}; "
            "if it was freed or shrunk, allocate it again first"
        )
    return Operand(form, address, device, tensor)


def allocate(form: Form, like: torch.Tensor, device: str) -> Operand:
    tensor = like.new_empty_strided(form.shape, form.strides, dtype=TORCH_DTYPES[form.element.name])
    return Operand(form, tensor.data_ptr(), device, tensor)


def refuse_recorded(tensor: torch.Tensor) -> None:
    # torch 2.11 to 2.14 have no public way to ask cheaply whether forward mode is on.
    dual = forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]
    if dual or (tensor.requires_grad and torch.is_grad_enabled()):
        raise ValueError(
            f"autograd is recording this tensor of shape {tuple(tensor.shape)}, and its gradient would be lost; "
            "pass .detach(), or call under torch.no_grad()"
        )


def note_write(tensor: Any) -> None:
    """Lets autograd notice that a tensor it saved has changed."""
    torch.autograd.graph.increment_version(tensor)
