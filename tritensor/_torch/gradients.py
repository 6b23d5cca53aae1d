"""Derivatives of moves, for eager calls and operators alike. Each is itself a move, so they nest to any depth.

A Function here computes no result. It is handed one, and only gives it a history.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritensor._arrays import torch_internals
from tritensor._arrays.dtypes import as_element
from tritensor._arrays.torch_tensors import TORCH_DTYPES, check_not_recorded
from tritensor._layout.formats import packed_strides, stride_order
from tritensor._layout.layout import Ints
from tritensor._moves import in_memory
from tritensor._moves.extras import NO_EXTRAS, Extras
from tritensor._moves.move import Move, Rule
from tritensor._plan.elements import working_float
from tritensor._torch import operators

# A shape and its strides, whose order of dims a result is to have.
_Like = tuple[Ints, Ints]


def record(move: Move, sources: Sequence[Tensor], extras: Extras, result: Tensor, is_new: bool = True) -> None:
    """Tells autograd that `result` is this move of the sources. It need not have been written yet."""
    # The result travels in a list, since a tensor would count as an input.
    if not is_new:
        check_write(move, sources, extras, result)
        _record_in_place(result, move.rule)
    elif move.rule.joins:
        Joined.apply([result], move, extras, *sources)
    else:
        Single.apply([result], move, extras, *sources, *extras.values())


def check_write(move: Move, sources: Sequence[Tensor], extras: Extras, out: Tensor) -> None:
    """Of all writes to an array that exists, autograd follows only `flip_`."""
    if not move.in_place:
        for each in (*sources, *extras.values(), out):
            if isinstance(each, Tensor):
                check_not_recorded(each)
    elif torch_internals.is_recorded_leaf(out):
        raise ValueError("flip_ would change a leaf that requires grad; use flip, or call it under torch.no_grad()")


class Single(torch_internals.SingleLevelFunction):  # type: ignore[misc]
    """y = move(x) * scale + bias or, where the terms follow the source, move(x * scale + bias).

    Each form's gradient is the other form, so backward is one launch.
    """

    @staticmethod
    def forward(ctx: Any, result: list[Tensor], move: Move, extras: Extras, x: Tensor, *values: Any) -> Tensor:
        ctx.move, ctx.like, ctx.dtype = move, (x.shape, x.stride()), x.dtype
        ctx.set_materialize_grads(False)
        # Tensors are kept through autograd, so that its hooks and its checks of versions apply.
        ctx.extras, tensors = dict(extras), []
        for name, value in extras.items():
            if isinstance(value, Tensor):
                ctx.extras[name] = value.shape
                # No derivative needs the values of the bias.
                tensors.append(None if name == "bias" else value)
        if tensors:
            # As with torch's own flip, x is not kept alive unless a gradient needs its values.
            needs_x = getattr(extras.get("scale"), "requires_grad", False)
            ctx.save_for_backward(x if needs_x else None, *tensors)
            ctx.save_for_forward(x, *tensors)
        return result[0]

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        needs = dict(zip(("x", *ctx.extras), ctx.needs_input_grad[3:], strict=True))
        found: dict[str, Tensor | None] = dict.fromkeys(needs)
        if gradient is None:
            return None, None, None, *found.values()
        x, extras = _saved(ctx, ctx.saved_tensors)
        rule, follows, scale = ctx.move.rule, ctx.move.terms_follow_source, extras.get("scale")
        back, places = rule.backward(ctx.like[0]), _without_terms(extras, fill=0)
        if gradient.is_complex() and not ctx.dtype.is_complex:
            gradient = gradient.real

        if needs["x"] and not rule.dims and scale is None and gradient.dtype == ctx.dtype:
            # The move only changed strides, which mean nothing to a gradient.
            found["x"] = gradient
        elif needs["x"]:
            found["x"] = moved(back, gradient, ctx.dtype, _scaled(scale, places), not follows, ctx.like)
        if needs.get("scale"):
            if follows:
                products = moved(back, gradient, _working_dtype(ctx), _scaled(x, places))
            else:
                products = moved(rule, x, _working_dtype(ctx), _scaled(gradient, _without_terms(extras)))
            found["scale"] = products.sum_to_size(ctx.extras["scale"])
        if needs.get("bias"):
            work = _working_dtype(ctx)
            summands = moved(back, gradient, work, places) if follows else gradient.to(work)
            found["bias"] = summands.sum_to_size(ctx.extras["bias"])
        return None, None, None, *found.values()

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor | None:
        move, of = ctx.move, dict(zip(("x", *ctx.extras), tangents[3:], strict=True))
        if not move.element.has_nan:
            return None
        primals = [each if each is None else torch_internals.dual_parts(each)[0] for each in ctx.saved_tensors]
        x, extras = _saved(ctx, primals)
        result, places = TORCH_DTYPES[move.element.name], _without_terms(extras, fill=0)
        dtype = result if of.get("scale") is None and of.get("bias") is None else _working_dtype(ctx)
        rule, follows = move.rule, move.terms_follow_source
        like = None if move.order is None else (move.shape, packed_strides(move.shape, move.order))

        # An outer level of torch.func differentiates these tangents in turn.
        with torch_internals.forward_mode():
            parts = []
            if (of_x := of["x"]) is not None:
                parts.append(moved(rule, of_x, dtype, _scaled(extras.get("scale"), places), follows, like))
            if (of_scale := of.get("scale")) is not None:
                parts.append(moved(rule, x, dtype, _scaled(of_scale, _without_terms(extras)), follows, like))
            if (of_bias := of.get("bias")) is not None and follows:
                parts.append(moved(rule, of_bias.expand(ctx.like[0]), dtype, places, follows, like))
            elif of_bias is not None:
                parts.append(cast(of_bias.expand(move.shape), dtype, like))
            total = sum(parts[1:], parts[0])
            return total if dtype == result else cast(total, result, like)


def _saved(ctx: Any, tensors: Sequence[Any]) -> tuple[Any, Extras]:
    """The source, if it was kept, and the extras. A shape among them stands for the next tensor."""
    x, *left = tensors or [None]
    return x, {name: left.pop(0) if isinstance(value, torch.Size) else value for name, value in ctx.extras.items()}


def _without_terms(extras: Extras, fill: int | None = None) -> Extras:
    """Those that say where elements go. What was filled depends on no input, so a derivative fills it with zeros."""
    places = {name: value for name, value in extras.items() if name not in ("scale", "bias")}
    return places | {"fill": fill} if fill is not None and "fill" in places else places


def _scaled(scale: object, extras: Extras) -> Extras:
    return extras if scale is None else {"scale": scale, **extras}


def _working_dtype(ctx: Any) -> torch.dtype:
    return TORCH_DTYPES[working_float(as_element(ctx.dtype), ctx.move.element).name]


class Joined(torch_internals.SingleLevelFunction):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, result: list[Tensor], move: Move, extras: Extras, *parts: Tensor) -> Tensor:
        ctx.move, ctx.extras, ctx.parts = move, extras, [(part.shape, part.dtype) for part in parts]
        return result[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Views of the gradient, after one cast for each dtype among the parts."""
        rule, (shapes, dtypes) = ctx.move.rule, zip(*ctx.parts, strict=True)
        (dim,), spans = rule.dims, rule.spans(shapes)
        found: list[Tensor | None] = [None] * len(spans)
        needed = [place for place, needs in enumerate(ctx.needs_input_grad[3:]) if needs]
        for dtype in dict.fromkeys(dtypes[place] for place in needed):
            places = [place for place in needed if dtypes[place] == dtype]
            stretch, first = gradient if dtype.is_complex else gradient.real, 0
            if stretch.dtype != dtype:
                first, end = spans[places[0]][0], sum(spans[places[-1]])
                stretch = cast(stretch.narrow(dim, first, end - first), dtype)
            for place in places:
                part = stretch.narrow(dim, spans[place][0] - first, spans[place][1])
                found[place] = part if part.ndim == len(shapes[place]) else part.view(shapes[place])
        return None, None, None, *found

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor | None:
        if not ctx.move.element.has_nan:
            return None
        # torch gives zeros for a part with no tangent, but nothing for one of integers.
        like = next(tangent for tangent in tangents if tangent is not None)
        parts = [
            like.new_zeros(()).expand(shape) if tangent is None else tangent
            for tangent, (shape, _) in zip(tangents[3:], ctx.parts, strict=True)
        ]
        with torch_internals.forward_mode():
            return operators.apply(ctx.move, parts, ctx.extras)


def split(x: Tensor, dim: int, sizes: Ints, drops_dim: bool) -> tuple[Tensor, ...]:
    recorded = x.requires_grad and torch.is_grad_enabled() and len(sizes) > 0
    # A Function with rules for forward mode and torch.func is one that Dynamo refuses. There torch's backward serves.
    if not recorded or torch_internals.transforms_active() or torch_internals.has_tangent(x):
        return x.unbind(dim) if drops_dim else x.split_with_sizes(sizes, dim)
    return Split.apply(x, dim, sizes, drops_dim, tuple(x.shape), x.stride())  # type: ignore[no-any-return]


class Split(torch.autograd.Function):
    """torch's views, whose gradients are joined straight into the layout of `x`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dim: int, sizes: Ints, drops_dim: bool, shape: Ints, strides: Ints
    ) -> tuple[Tensor, ...]:
        ctx.dim, ctx.sizes, ctx.drops_dim = dim - x.ndim, sizes, drops_dim
        ctx.like, ctx.dtype = (shape, strides), x.dtype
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
        rule = Rule.named["Join"]((ctx.dim,), ctx.drops_dim, tuple(gaps))  # type: ignore[call-arg]
        extras = {"fill": 0} if len(parts) < len(gradients) else NO_EXTRAS
        return moved(rule, parts, ctx.dtype, extras, like=ctx.like) if parts else None, None, None, None, None, None


def _record_in_place(x: Tensor, rule: Rule) -> None:
    """torch refuses a bad record only after `forward`, so the data must not have changed by then."""
    try:
        InPlace.apply(x, rule)
    except RuntimeError as error:
        raise ValueError(f"autograd cannot follow flip_ here, so use flip: {error}") from None


class InPlace(torch_internals.SingleLevelFunction):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, rule: Rule) -> Tensor:
        ctx.rule = rule
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return moved(ctx.rule.backward(gradient.shape), gradient, gradient.dtype), None


def cast(x: Tensor, dtype: torch.dtype, like: _Like | None = None) -> Tensor:
    return moved(Rule.named["Flip"](()), x, dtype, like=like)


def moved(
    rule: Rule,
    source: Tensor | Sequence[Tensor],
    dtype: torch.dtype,
    extras: Extras = NO_EXTRAS,
    terms_follow_source: bool = False,
    like: _Like | None = None,
) -> Tensor:
    """A move that needs no check, by the same route and cache as any other."""
    sources, options = [source] if isinstance(source, Tensor) else source, (rule, dtype, terms_follow_source, like)
    result: Any = in_memory.run_unless_traced(_unchecked, options, sources, extras, None, record)
    if result is None:
        result = operators.apply(_unchecked(sources, extras, None, *options), sources, extras)
    return result  # type: ignore[no-any-return]


def _unchecked(
    sources: Sequence[Any],
    extras: Extras,
    out: None,
    rule: Rule,
    dtype: torch.dtype,
    terms_follow_source: bool,
    like: _Like | None,
) -> Move:
    shape, order = rule.shape([tuple(source.shape) for source in sources]), None
    if like is not None and not torch_internals.depend_on_data((*like[0], *like[1])):
        order = tuple(stride_order(*like))
    return Move(rule, shape, as_element(dtype), order, terms_follow_source)
