"""Writing one operand into another, on one device."""

from functools import lru_cache

import numpy as np

from tritensor._arrays import kinds
from tritensor._arrays.operand import Operand
from tritensor._executors.selection import executor_for
from tritensor._layout import formats
from tritensor._layout.layout import Ints
from tritensor._layout.overlap import SEARCH_LIMIT, overlaps_itself
from tritensor._plan.elements import Element, check_cast
from tritensor._plan.forms import CACHE_SIZE, Form, form_of
from tritensor._plan.planner import plan_copy

# How hard NumPy may try to prove that two interleaved arrays are apart, before we pay for a temporary.
_OVERLAP_WORK = 1000


def run_copy(source: Operand, target: Operand) -> None:
    """The two have one shape and one device, and share no memory."""
    if target.form.count:
        plan = plan_copy(source.placed, target.placed)
        executor_for(target.device).run(plan, source, target)


def write(source: Operand, target: Operand) -> None:
    """Broadcasts into the caller's memory, as if the whole source were read first."""
    check_same_device(source.device, target.device)
    check_write(source, target)
    note_write(target)
    if not same_elements(source.expanded(target.form.shape), target):
        run_copy(apart_from(target, source), target)


def apart_from(target: Operand, source: Operand) -> Operand:
    """The source, broadcast to the target, and copied first if writing the target could change it."""
    safe = packed_copy(source, source.form.element) if may_overlap(source, target) else source
    return safe.expanded(target.form.shape)


def note_write(target: Operand) -> None:
    if executor_for(target.device).moves_data:
        kinds.note_write(target)


def packed_copy(source: Operand, element: Element) -> Operand:
    copy = scratch(dense_form(source.form, element, formats.PRESERVE), source.device)
    run_copy(source, copy)
    return copy


def scratch(form: Form, device: str) -> Operand:
    if executor_for(device).moves_data:
        return kinds.allocate_scratch(form, device)
    return Operand(form, 0, device, None)


@lru_cache(CACHE_SIZE)
def dense_form(like: Form, element: Element, layout: str | Ints) -> Form:
    """`layout` is a memory format, or the dims from fastest to slowest."""
    if layout == formats.PRESERVE:
        return form_of(like.shape, formats.preserved_strides(like.shape, like.strides), element)
    order = formats.format_order(like.shape, layout) if isinstance(layout, str) else layout
    if sorted(order) != list(range(len(like.shape))):
        raise ValueError(f"order {order} must name each dim of shape {like.shape} once")
    return form_of(like.shape, formats.packed_strides(like.shape, order), element)


def check_same_device(first: str, second: str) -> None:
    if first != second:
        raise ValueError(f"the arrays are on {first!r} and {second!r}; move one with .to() first")


def check_write(source: Operand, target: Operand) -> None:
    check_cast(source.form.element, target.form.element)
    source.expanded(target.form.shape)
    check_writable(target)


def check_writable(target: Operand) -> None:
    if not target.writable:
        raise ValueError(f"the output of shape {target.form.shape} is read-only; pass a writable array")
    check_distinct(target.form)


@lru_cache(CACHE_SIZE)
def check_distinct(form: Form) -> None:
    overlaps = overlaps_itself(form.shape, form.strides)
    if overlaps is not False:
        verdict = "overlaps itself" if overlaps else f"may overlap itself ({SEARCH_LIMIT} steps did not decide)"
        raise ValueError(f"the output of shape {form.shape} and strides {form.strides} {verdict}; write to a clone")


def same_elements(first: Operand, second: Operand) -> bool:
    """For operands of one shape and one device."""
    one, other = first.form, second.form
    return (
        first.address == second.address
        and one.element is other.element
        and all(size == 1 or a == b for size, a, b in zip(one.shape, one.strides, other.strides, strict=True))
    )


def spans_meet(first: Operand, second: Operand) -> bool:
    return (
        first.address + first.form.low < second.address + second.form.high
        and second.address + second.form.low < first.address + first.form.high
    )


def may_overlap(first: Operand, second: Operand) -> bool:
    """Judged by address, for operands on one device. It never errs towards False."""
    if not spans_meet(first, second):
        return False
    return np.may_share_memory(first.ndarray(), second.ndarray(), max_work=_OVERLAP_WORK)  # type: ignore[arg-type]
