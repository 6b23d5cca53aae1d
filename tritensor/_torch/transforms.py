"""The rules of the operators for autograd and `vmap`. Each is itself a move, so they nest to any depth."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritensor._arrays import torch_internals
from tritensor._arrays.dtypes import as_element
from tritensor._layout.formats import stride_order
from tritensor._layout.layout import Ints
from tritensor._moves import in_memory
from tritensor._moves.move import ROLES, Extras, Move, Rule
from tritensor._plan.elements import working_float
from tritensor._torch import operators
from tritensor._torch.operators import LIBRARY, apply, unpacked


def moved(
    rule: Rule, source: Tensor, dtype: torch.dtype, order: Ints | None = None, follow: bool = False, **extras: Any
) -> Tensor:
    return apply(Move(rule, (), as_element(dtype), order, follow), [source], Extras(**extras))


class Single(torch_internals.SingleLevelFunction):  # type: ignore[misc]
    """y = move(x) * scale + bias or, where the terms follow the source, move(x * scale + bias).

    Each form's gradient is the other form, so backward is one launch.
    """

    @staticmethod
    def forward(ctx: Any, below: Callable[..., Tensor], x: Tensor, *arguments: Any) -> Tensor:
        ctx.move, _, extras = unpacked(x, *arguments)
        scale, bias, samples, starts, ctx.scale_number = arguments[:5]
        ctx.x_dtype, ctx.x_order, ctx.x_shape, ctx.fill = x.dtype, order_of(x), tuple(x.shape), extras.fill
        ctx.work = getattr(torch, working_float(as_element(x.dtype), ctx.move.element).name)
        ctx.term_shapes = [None if term is None else term.shape for term in (scale, bias)]
        ctx.set_materialize_grads(False)
        # As with torch's own flip, x is not kept alive unless a gradient needs its values.
        ctx.save_for_backward(x if scale is not None and scale.requires_grad else None, scale, samples, starts)
        ctx.save_for_forward(x, scale, samples, starts)
        return below(x, *arguments)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        x, scale, samples, starts = ctx.saved_tensors
        rule, follows = ctx.move.rule, ctx.move.terms_follow_source
        back, places = rule.backward(ctx.x_shape), {"samples": samples, "starts": starts}
        zero, found = None if ctx.fill is None else 0, list[Tensor | None]([None] * len(ctx.needs_input_grad))
        if gradient is None:
            return tuple(found)

        def carried_back(dtype: torch.dtype, order: Ints | None = None, scale: object = None) -> Tensor:
            return moved(back, gradient, dtype, order, not follows, scale=scale, fill=zero, **places)

        if ctx.needs_input_grad[1]:
            gradient, factor = (
                gradient if ctx.x_dtype.is_complex else gradient.real,
                ctx.scale_number if scale is None else scale,
            )
            only_restrided = not rule.dims and factor is None and gradient.dtype == ctx.x_dtype
            found[1] = gradient if only_restrided else carried_back(ctx.x_dtype, ctx.x_order, factor)
        if ctx.needs_input_grad[2]:
            if follows:
                product = moved(back, gradient, ctx.work, scale=x, fill=zero, **places)
            else:
                product = moved(rule, x, ctx.work, scale=gradient, fill=ctx.fill, **places)
            found[2] = product.sum_to_size(ctx.term_shapes[0])
        if ctx.needs_input_grad[3]:
            found[3] = (carried_back(ctx.work) if follows else gradient.to(ctx.work)).sum_to_size(ctx.term_shapes[1])
        return tuple(found)

    @staticmethod
    def jvp(
        ctx: Any, _: None, of_x: Tensor | None, of_scale: Tensor | None, of_bias: Tensor | None, *others: None
    ) -> Tensor | None:
        rule, shape, element, order, follows, _ = ctx.move
        if not element.has_nan:
            return None
        x, scale, samples, starts = (
            each if each is None else torch_internals.dual_parts(each)[0] for each in ctx.saved_tensors
        )
        result, zero = getattr(torch, element.name), None if ctx.fill is None else 0
        dtype = result if of_scale is None and of_bias is None else ctx.work

        def carried(source: Any, scale: object = None, fill: complex | None = zero) -> Tensor:
            return moved(rule, source, dtype, order, follows, scale=scale, samples=samples, starts=starts, fill=fill)

        # An outer level of torch.func differentiates these tangents in turn.
        with torch_internals.forward_mode():
            parts = [] if of_x is None else [carried(of_x, ctx.scale_number if scale is None else scale)]
            parts += [] if of_scale is None else [carried(x, of_scale, ctx.fill)]
            if of_bias is not None:
                parts.append(
                    carried(of_bias.expand(ctx.x_shape)) if follows else _cast(of_bias.expand(shape), dtype, order)
                )
            total = sum(parts[1:], parts[0])
            return total if dtype == result else _cast(total, result, order)


class Joined(torch_internals.SingleLevelFunction):  # type: ignore[misc]
    """Autograd sees no tensor inside a list, so the parts come one by one, after the operator's other arguments."""

    @staticmethod
    def forward(ctx: Any, below: Callable[..., Tensor], arguments: tuple[Any, ...], *parts: Tensor) -> Tensor:
        ctx.move, _, ctx.extras = unpacked(parts, *arguments)
        ctx.shapes, ctx.dtypes = [tuple(part.shape) for part in parts], [part.dtype for part in parts]
        return below(list(parts), *arguments)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Views of the gradient, after one cast for each dtype among the parts."""
        (dim,), spans = ctx.move.rule.dims, ctx.move.rule.spans(ctx.shapes)
        found: list[Tensor | None] = [None] * len(spans)
        needed = [place for place, needs in enumerate(ctx.needs_input_grad[2:]) if needs]
        for dtype in dict.fromkeys(ctx.dtypes[place] for place in needed):
            places = [place for place in needed if ctx.dtypes[place] == dtype]
            first, end = spans[places[0]][0], sum(spans[places[-1]])
            stretch = (gradient if dtype.is_complex else gradient.real).narrow(dim, first, end - first)
            stretch = stretch if stretch.dtype == dtype else _cast(stretch, dtype)
            for place in places:
                found[place] = stretch.narrow(dim, spans[place][0] - first, spans[place][1]).view(ctx.shapes[place])
        return None, None, *found

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: Tensor) -> Tensor | None:
        with torch_internals.forward_mode():
            return apply(ctx.move, tangents, ctx.extras) if ctx.move.element.has_nan else None


class Split(torch.autograd.Function):
    """torch's views, whose gradients are joined straight into the layout of `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, sizes: Ints, drops_dim: bool, order: Ints | None) -> tuple[Tensor, ...]:
        ctx.dim, ctx.sizes, ctx.drops_dim, ctx.order, ctx.dtype = dim - x.ndim, sizes, drops_dim, order, x.dtype
        ctx.set_materialize_grads(False)
        return x.unbind(dim) if drops_dim else x.split_with_sizes(sizes, dim)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        parts, gaps = [], [0]
        for gradient, size in zip(gradients, ctx.sizes, strict=True):
            if gradient is None:
                gaps[-1] += size
            else:
                parts.append(gradient)
                gaps.append(0)
        move = Move(Rule.named["Join"]((ctx.dim,), ctx.drops_dim, tuple(gaps)), (), as_element(ctx.dtype), ctx.order)  # type: ignore[call-arg]
        extras = Extras(fill=0 if len(parts) < len(gradients) else None)
        return apply(move, parts, extras) if parts else None, None, None, None, None


class FlipInPlace(torch.autograd.Function):
    """Only the record of a flip. torch refuses a bad one after `forward`, so the data must not change before then."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rule: Rule) -> Tensor:
        ctx.rule = rule
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return moved(ctx.rule, gradient, gradient.dtype), None


def write(move: Move, sources: Sequence[Tensor], extras: Extras, out: Tensor) -> Tensor:
    """Straight to memory if autograd is all that watches. Otherwise through a temporary, and torch's own `copy_`."""
    tensors = [each for each in (*sources, *extras, out) if isinstance(each, Tensor)]
    if not all(torch_internals.is_eager(each) for each in tensors):
        return out.copy_(apply(move, sources, extras, broadcasts=not move.in_place))
    if torch_internals.is_recorded(out):
        try:
            FlipInPlace.apply(out, move.rule)
        except RuntimeError as error:
            raise ValueError(f"autograd cannot follow flip_ here, so use flip: {error}") from None
    in_memory.run(in_memory.already_checked, (move,), sources, extras, out)
    return out


def split(x: Tensor, dim: int, sizes: Ints, drops_dim: bool) -> tuple[Tensor, ...]:
    recorded = x.requires_grad and torch.is_grad_enabled() and len(sizes) > 0
    # A Function with rules for forward mode and torch.func is one that Dynamo refuses. There torch's backward serves.
    if not recorded or torch_internals.transforms_active() or torch_internals.has_tangent(x):
        return x.unbind(dim) if drops_dim else x.split_with_sizes(sizes, dim)
    return Split.apply(x, dim, sizes, drops_dim, tuple(stride_order(tuple(x.shape), x.stride())))  # type: ignore[no-any-return]


def order_of(x: Tensor) -> Ints | None:
    return None if torch_internals.has_data_dependent_sizes(x) else tuple(stride_order(tuple(x.shape), x.stride()))


def _cast(x: Tensor, dtype: torch.dtype, order: Ints | None = None) -> Tensor:
    return moved(Rule.named["Flip"](()), x, dtype, order)


def _vmap(
    info: Any, batch_dims: tuple[Any, ...], sources: Tensor | list[Tensor], *arguments: Any
) -> tuple[Tensor, int]:
    """Every array gets the batch as its dim 0. A rule counts its dims from the end, so it stays as it is."""
    shape, of_sources = arguments[10], batch_dims[0] if isinstance(sources, list) else [batch_dims[0]]

    def batched(tensor: Tensor, dim: int | None, added: int = 0) -> Tensor:
        tensor = tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        return tensor[(slice(None), *[None] * added)] if added else tensor

    listed = [
        batched(*each) for each in zip(sources if isinstance(sources, list) else [sources], of_sources, strict=True)
    ]
    move, _, extras = unpacked(listed, *arguments[:10], None, *arguments[11:])
    # Dims that a broadcast adds go between the batch and the rest.
    added = 0 if shape is None else len(shape) + 1 - len(move.shape)
    rank, changed = len(move.shape) + added, {}
    for role, dim in zip(ROLES, batch_dims[1:5], strict=False):
        extra = getattr(extras, role)
        if role in ("samples", "starts") and extra is not None:
            changed[role] = batched(extra, dim, added)
        elif dim is not None:
            changed[role] = batched(extra, dim, rank - extra.ndim)
    order = None if move.order is None else (*(dim + 1 for dim in move.order), 0)
    move = move._replace(order=order, shape=(info.batch_size, *(shape or ())))
    listed = [batched(source, 0, added) for source in listed]
    return apply(move, listed, extras._replace(**changed), broadcasts=shape is not None), 0


def _join_in_a_loop(parts: Sequence[Tensor], *arguments: Any) -> Tensor:
    """For torch's older vmap, which has a rule for `cat` and can loop over `move`."""
    move, _, _ = unpacked(parts, *arguments)
    rule: Any = move.rule
    (dim,), cast = rule.dims, [_cast(part, getattr(torch, move.element.name)) for part in parts]
    cast, pieces = [part.unsqueeze(dim) if rule.stacks else part for part in cast], []
    for place, gap in enumerate(rule.gaps or [0] * (len(parts) + 1)):
        sizes = list(move.shape)
        sizes[dim] = gap
        pieces += [cast[0].new_zeros(sizes), *cast[place : place + 1]]
    return torch.cat(pieces, dim)


LIBRARY.impl("move", torch_internals.autograd_kernel(operators.single, Single.apply), "Autograd", with_keyset=True)
LIBRARY.impl(
    "join",
    torch_internals.autograd_kernel(operators.join, lambda below, parts, *rest: Joined.apply(below, rest, *parts)),
    "Autograd",
    with_keyset=True,
)
LIBRARY.impl("join", _join_in_a_loop, "Batched")
for _name in ("move", "join"):
    torch.library.register_vmap(f"tritensor::{_name}", _vmap, lib=LIBRARY)
