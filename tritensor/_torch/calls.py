"""The public calls, checked and turned into operators. Dynamo traces this file, so it reads no address and no cache."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritensor._arrays import kinds, torch_internals
from tritensor._arrays.dtypes import as_element
from tritensor._arrays.torch_tensors import TORCH_DTYPES, check_strided, refuse_recorded
from tritensor._comparing import equal as equality
from tritensor._layout import formats
from tritensor._layout.arguments import wrap_dims
from tritensor._layout.layout import Ints
from tritensor._ops import moves, options
from tritensor._ops.options import Facts
from tritensor._ops.tensor import wrap
from tritensor._ops.writing import check_same_device
from tritensor._plan.elements import ELEMENTS, Element, check_cast, promote
from tritensor._torch import operators, transforms


class Request(NamedTuple):
    """A checked `flip` or `copy`, in the operators' terms."""

    dims: list[int]
    dtype: torch.dtype
    order: list[int] | None
    tensors: tuple[Any, ...]  # scale, bias and mask
    numbers: tuple[Any, ...]  # scale and bias
    terms_follow_source: bool = False


def request_for(
    x: Tensor, dims: Ints, dtype: Any, memory_format: Any, scale: Any, bias: Any, samples: Any, out: Tensor | None
) -> Request:
    source, name = _facts(x), formats.as_format(memory_format)
    dims, has_terms = wrap_dims(dims, x.ndim), scale is not None or bias is not None
    wanted = None if dtype is None else _element(dtype)
    if out is None:
        default = options.default_with_terms(source.element) if has_terms else source.element
        result = Facts(source.shape, default if wanted is None else wanted, source.device)
    else:
        result = _facts(out)
        moves.check_out_agrees(result.element, wanted, None if name == formats.PRESERVE or is_in(out, name) else name)
        check_same_device(source.device, result.device)
        options.check_broadcasts("x", source.shape, result.shape)
    if has_terms:
        options.check_real(source.element, result.element)
    check_cast(source.element, result.element)

    (scale, scale_number), (bias, bias_number) = _term("scale", scale, result), _term("bias", bias, result)
    if samples is not None:
        samples = _as_tensor(options.as_samples(samples))
        options.check_samples(_facts(samples), source, dims)
        samples = samples.view(samples.shape[0], *[1] * (x.ndim - 1))
    order = None if name == formats.PRESERVE else list(formats.format_order(result.shape, name))
    return Request(
        list(dims), TORCH_DTYPES[result.element.name], order, (scale, bias, samples), (scale_number, bias_number)
    )


def move(x: Tensor, request: Request) -> Tensor:
    result: Tensor = operators.move(x, *request[:3], request.terms_follow_source, *request.tensors, *request.numbers)
    return result


def move_out(x: Tensor, request: Request, out: Tensor) -> None:
    check_not_recorded(x, out, *request.tensors)
    if torch_internals.transforms_active() or not torch_internals.is_eager(out):
        # Only torch's own writes are traced rightly: a mutating custom op loses a view's offset.
        dims = [dim + out.ndim - x.ndim for dim in request.dims]
        out.copy_(move(x.expand(out.shape), request._replace(dims=dims)))
    else:
        operators.move_out(out, x, request.dims, *request.tensors, *request.numbers)


def flip_in_place(x: Tensor, dims: Ints) -> None:
    request = request_for(x, dims, None, formats.PRESERVE, None, None, None, None)
    check_not_a_recorded_leaf(x)
    if not torch_internals.is_eager(x):
        x.copy_(move(x, request))
    elif torch_internals.is_recorded(x):
        transforms.flip_recorded_in_place(x, request.dims)
    else:
        operators.flip_in_place(x, request.dims)


def equal(a: Tensor, b: Tensor, equal_nan: bool, bitwise: bool, out: Tensor | None) -> Any:
    for tensor in (a, b, out):
        if kinds.is_dtensor(tensor):
            kinds.refuse_subclass(type(tensor))
    first, second = _facts(a), _facts(b)
    check_same_device(first.device, second.device)
    if not bitwise and first.shape == second.shape:
        promote(first.element, second.element)
    if out is not None:
        flag = _facts(out)
        equality.check_flag(flag.shape, flag.element)
        check_same_device(first.device, flag.device)
    elif a.is_meta:
        raise ValueError("tensors on 'meta' have no values to compare; pass out= for an answer on 'meta'")
    answer = operators.equal(a.detach(), b.detach(), bool(equal_nan), bool(bitwise))
    return bool(answer) if out is None else out.copy_(answer)


def is_in(x: Tensor, memory_format: str) -> bool:
    order = formats.format_order(_facts(x).shape, memory_format)
    if torch.compiler.is_compiling():
        return torch_internals.is_known_packed(x, order)
    return x.is_contiguous(memory_format=_torch_format(memory_format))


def unchanged(x: Tensor, memory_format: str) -> Tensor:
    """`x`, which is in that format. `torch.jit.trace` must still record a call, for inputs that will not be."""
    return x.contiguous(memory_format=_torch_format(memory_format))


def _torch_format(name: str) -> Any:
    return getattr(torch, "contiguous_format" if name == formats.CONTIGUOUS else name)


def check_not_a_recorded_leaf(x: Tensor) -> None:
    recorded = x.requires_grad and torch.is_grad_enabled()
    if recorded and not torch.compiler.is_compiling() and torch_internals.is_leaf_or_view_of_one(x):
        raise ValueError("flip_ would change a leaf that requires grad; use flip, or call it under torch.no_grad()")


def check_not_recorded(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and torch_internals.is_recorded(tensor):
            refuse_recorded(tensor)


def _facts(tensor: Tensor) -> Facts:
    if not (torch_internals.is_known_type(type(tensor)) or kinds.is_dtensor(tensor)):
        kinds.refuse_subclass(type(tensor))
    check_strided(tensor)
    return Facts(tuple(tensor.shape), _element(tensor.dtype), str(tensor.device))


def _element(dtype: Any) -> Element:
    name = str(dtype).removeprefix("torch.") if isinstance(dtype, str | torch.dtype) else ""
    return ELEMENTS[name if name in ELEMENTS else _dtype_name(dtype)]


@torch_internals.constant_when_traced
def _dtype_name(dtype: Any) -> str:
    return as_element(dtype).name


def _term(name: str, term: Any, result: Facts) -> tuple[Tensor | None, Any]:
    if isinstance(term, float | int | torch.SymFloat | torch.SymInt) and torch_internals.is_symbolic(term):
        # As an operator's argument, each new value would be compiled anew.
        return torch.ones((), dtype=torch.float64, device=result.device).mul(term), None
    if term is None or isinstance(term, float):
        return None, term
    if not kinds.is_array(term):
        return None, options.as_number(name, term)
    tensor = _as_tensor(term)
    options.check_term(name, _facts(tensor), result)
    return tensor, None


def _as_tensor(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array
    if torch.compiler.is_dynamo_compiling() and isinstance(array, np.ndarray):
        return torch.from_numpy(array)
    # A copy, because torch has no negative strides and no read-only tensors.
    return wrap(array).clone().torch()
