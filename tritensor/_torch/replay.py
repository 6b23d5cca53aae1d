"""A cache in front of the route, for a plain move of one torch tensor on a GPU. Small ones are bound by the host.

It asks the route for the plan, and remembers it under torch's own facts, which spares building operands at each call.
Whatever is unusual or wrong is left to the route, which also names the cause.
"""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritensor._arrays.torch_internals import is_watched, note_write
from tritensor._arrays.torch_tensors import TORCH_DTYPES, form_from
from tritensor._layout.layout import Ints
from tritensor._moves import in_memory
from tritensor._moves.move import NO_EXTRAS, Check
from tritensor._moves.watching import watchers
from tritensor._plan.forms import CACHE_SIZE, VECTOR_BYTES
from tritensor._plan.regions import Plan
from tritensor._selection import executor_for


class _Known(NamedTuple):
    plan: Plan
    device: str
    item_bytes: int
    span: int  # bytes from the source's first element to the end of its last
    result_item_bytes: int
    result_span: int
    shape: Ints
    strides: Ints
    new_dtype: torch.dtype | None


def replay(check: Check, options: tuple[Hashable, ...], x: Tensor, out: Any) -> Tensor | None:
    """The call's result, or None if it must take the route."""
    if (x.requires_grad and torch.is_grad_enabled()) or is_watched() or watchers:
        return None
    try:
        source = x.data_ptr()
        facts = x.shape, x.stride(), x.dtype, x.is_conj(), x.is_neg(), x.device, source % VECTOR_BYTES
        if out is None:
            known = _known(check, options, facts, None)
        elif type(out) is not Tensor or out.requires_grad:
            return None
        else:
            target = out.data_ptr()
            of_out = out.shape, out.stride(), out.dtype, out.is_conj(), out.is_neg(), out.device, target % VECTOR_BYTES
            known = _known(check, options, facts, of_out)
    except (RuntimeError, TypeError, ValueError):
        return None
    if known is None:
        return None
    plan, device, item_bytes, span, result_item_bytes, result_span, shape, strides, new_dtype = known
    # A storage can be freed or shrunk under its tensor.
    if not source or x.storage_offset() * item_bytes + span > x.untyped_storage().nbytes():
        return None
    launch = executor_for(device).by_address(plan, device)
    if launch is None:
        return None
    if out is None:
        # torch takes a fifth longer over a call with a keyword.
        out = (
            x.new_empty_strided(shape, strides)
            if new_dtype is None
            else x.new_empty_strided(shape, strides, dtype=new_dtype)
        )
        if (target := out.data_ptr()) % VECTOR_BYTES:
            return None
    else:
        fits = target and out.storage_offset() * result_item_bytes + result_span <= out.untyped_storage().nbytes()
        if not fits or -result_span < target - source < span:
            return None
        note_write(out)
    launch(source, target)
    return out  # type: ignore[no-any-return]


@lru_cache(CACHE_SIZE)
def _known(
    check: Check, options: tuple[Hashable, ...], facts: tuple[Any, ...], of_out: tuple[Any, ...] | None
) -> _Known | None:
    source = form_from(*facts)
    planned = in_memory.planned_for(check, options, NO_EXTRAS, of_out and form_from(*of_out), source)
    if planned is None or not planned.plan.regions:
        return None
    result = planned.result
    new_dtype = None if result.element.name == source.element.name else TORCH_DTYPES[result.element.name]
    sizes = source.element.size, source.high, result.element.size, result.high
    return _Known(planned.plan, source.device, *sizes, result.shape, result.strides, new_dtype)
