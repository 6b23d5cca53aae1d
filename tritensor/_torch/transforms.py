"""The rules of `move` for autograd and `vmap`. Each is written in `move` itself, so they nest to any depth."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritensor._arrays import kinds, torch_internals
from tritensor._layout.formats import stride_order
from tritensor._ops import moves
from tritensor._torch.operators import LIBRARY, move


class Move(torch_internals.SingleLevelFunction):  # type: ignore[misc]
    """y = flip(x) * scale + bias or, where the terms follow the source, flip(x * scale + bias).

    Each form's gradient is the other form, so backward is one launch.
    """

    @staticmethod
    def forward(ctx: Any, below: Callable[..., Tensor], *arguments: Any) -> Tensor:
        x, ctx.dims, ctx.dtype, ctx.order, ctx.follow, scale, bias, mask, ctx.scale_number, _ = arguments
        ctx.x_dtype, ctx.x_order, ctx.shape = x.dtype, order_of(x), x.shape
        ctx.work = torch.float64 if torch.float64 in (x.dtype, ctx.dtype) else torch.float32
        ctx.term_shapes = [None if term is None else term.shape for term in (scale, bias)]
        ctx.set_materialize_grads(False)
        # As with torch's own flip, x is not kept alive unless a gradient needs its values.
        ctx.save_for_backward(x if scale is not None and scale.requires_grad else None, scale, mask)
        ctx.save_for_forward(x, scale, mask)
        return below(*arguments)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        x, scale, mask = ctx.saved_tensors
        of_x = of_scale = of_bias = None
        if gradient is not None and ctx.needs_input_grad[1]:
            gradient = gradient if ctx.x_dtype.is_complex else gradient.real
            of_x = move(
                gradient, ctx.dims, ctx.x_dtype, ctx.x_order, not ctx.follow, scale, None, mask, ctx.scale_number, None
            )
        if gradient is not None and ctx.needs_input_grad[6]:
            flipped, other = (gradient, x) if ctx.follow else (x, gradient)
            product = move(flipped, ctx.dims, ctx.work, None, False, other, None, mask, None, None)
            of_scale = product.sum_to_size(ctx.term_shapes[0])
        if gradient is not None and ctx.needs_input_grad[7]:
            if ctx.follow or gradient.dtype != ctx.work:
                gradient = move(gradient, ctx.dims * ctx.follow, ctx.work, None, False, None, None, mask, None, None)
            of_bias = gradient.sum_to_size(ctx.term_shapes[1])
        return None, of_x, None, None, None, None, of_scale, of_bias, None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor | None:
        if not (ctx.dtype.is_floating_point or ctx.dtype.is_complex):
            return None
        of_x, of_scale, of_bias = tangents[1], tangents[6], tangents[7]
        x, scale, mask = (None if each is None else torch_internals.dual_parts(each)[0] for each in ctx.saved_tensors)
        dtype = ctx.dtype if of_scale is None and of_bias is None else ctx.work

        def moved(source: Any, scale: Tensor | None, number: float | None = None, flips: bool = True) -> Tensor:
            dims = ctx.dims if flips else []
            result: Tensor = move(source, dims, dtype, ctx.order, ctx.follow, scale, None, mask, number, None)
            return result

        # An outer level of torch.func differentiates these tangents in turn.
        with torch_internals.forward_mode():
            parts = [] if of_x is None else [moved(of_x, scale, ctx.scale_number)]
            parts += [] if of_scale is None else [moved(x, of_scale)]
            parts += [] if of_bias is None else [moved(of_bias.expand(ctx.shape), None, flips=ctx.follow)]
            total = sum(parts[1:], parts[0])
            return total if dtype == ctx.dtype else move(total, [], ctx.dtype, ctx.order, False, *[None] * 5)


class FlipInPlace(torch.autograd.Function):
    """Only the record of a flip. torch refuses a bad one after `forward`, so the data must not change before then."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dims: list[int]) -> Tensor:
        ctx.dims = dims
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return move(gradient, ctx.dims, gradient.dtype, None, False, *[None] * 5), None


def flip_recorded_in_place(x: Tensor, dims: list[int]) -> None:
    def record() -> None:
        try:
            FlipInPlace.apply(x, dims)  # type: ignore[no-untyped-call, unused-ignore]
        except RuntimeError as error:
            raise ValueError(f"autograd cannot follow flip_ here, so use flip: {error}") from None

    moves.flip_in_place(kinds.describe(x, allow_recorded=True), tuple(dims), record)


def order_of(x: Tensor) -> list[int] | None:
    return None if torch_internals.has_data_dependent_sizes(x) else stride_order(tuple(x.shape), x.stride())


def _vmap(info: Any, batch_dims: tuple[Any, ...], x: Tensor, *arguments: Any) -> tuple[Tensor, int]:
    dims, dtype, order, follow, *options = arguments
    x = x.expand(info.batch_size, *x.shape) if batch_dims[0] is None else x.movedim(batch_dims[0], 0)
    for place, dim in enumerate(batch_dims[5:]):
        if dim is not None:
            tensor = options[place].movedim(dim, 0)
            options[place] = tensor[(slice(None), *[None] * (x.ndim - tensor.ndim))]
    order = None if order is None else [*(dim + 1 for dim in order), 0]
    return move(x, [dim + 1 for dim in dims], dtype, order, follow, *options), 0


LIBRARY.impl("move", torch_internals.autograd_kernel(move, Move), "Autograd", with_keyset=True)
torch.library.register_vmap("tritensor::move", _vmap, lib=LIBRARY)
