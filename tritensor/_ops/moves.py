"""`copy`, `flip`, `flip_` and `contiguous`, on arrays that have memory and that autograd is not recording.

Small arrays are bound by the time of these calls, so all that depends on layouts alone is one cached look-up.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from tritensor._arrays import kinds
from tritensor._arrays.dtypes import as_element
from tritensor._arrays.operand import Operand
from tritensor._executors.selection import executor_for
from tritensor._layout import formats
from tritensor._layout.arguments import wrap_dims
from tritensor._layout.layout import Ints
from tritensor._ops.writing import (
    check_distinct,
    check_writable,
    dense_form,
    note_write,
    run_copy,
    scratch,
    spans_meet,
    write,
)
from tritensor._plan.elements import Element, check_cast
from tritensor._plan.forms import CACHE_SIZE, Form, expanded_form, flipped_form
from tritensor._plan.planner import plan_copy, plan_flip_in_place
from tritensor._plan.plans import Plan
from tritensor._plan.walk import VECTOR_BYTES


def into_new(x: Any, dims: Ints, dtype: Any, memory_format: Any, unless_in_format: bool = False) -> Any:
    describe, allocate = kinds.kind_of(type(x))
    source = describe(x, True)
    if unless_in_format and is_in(source.form, memory_format):
        return x
    try:
        form, plan = new_recipe(source.form, source.address % VECTOR_BYTES, dims, dtype, memory_format)
    except TypeError:
        # An option that cannot be hashed deserves its own message.
        _options(dtype, memory_format)
        raise
    device = source.device
    executor = executor_for(device)
    result, target = allocate(form, x, device) if executor.moves_data else (None, scratch(form, device))
    if plan and target.address % VECTOR_BYTES == 0:
        executor.run(plan, source, target)
    else:
        run_copy(source.flipped(dims), target)
    return result


def into_out(x: Any, dims: Ints, dtype: Any, memory_format: Any, out: Any) -> Any:
    source, target = kinds.kind_of(type(x)).describe(x, True), kinds.kind_of(type(out)).describe(out, True)
    if dtype is not None or memory_format is not formats.PRESERVE:
        check_out(target.form, dtype, memory_format)
    if source.device != target.device or not target.writable or spans_meet(source, target):
        write(source.flipped(dims), target)
        return out
    plan = _out_recipe(source.form, source.address % VECTOR_BYTES, dims, target.form, target.address % VECTOR_BYTES)
    note_write(target)
    if plan:
        executor_for(target.device).run(plan, source, target)
    return out


def contiguous(x: Any, memory_format: Any) -> Any:
    return into_new(x, (), None, formats.as_format(memory_format), True)


def flip_in_place(array: Operand, dims: Ints, once_checked: Callable[[], None] = lambda: None) -> None:
    flipped_form(array.form, dims)
    check_writable(array)
    once_checked()
    note_write(array)
    for plan in plan_flip_in_place(array.placed, dims) if array.form.count else ():
        executor_for(array.device).run(plan, array, array)


def check_out(out: Form, dtype: Any, memory_format: Any) -> None:
    element, name = _options(dtype, memory_format)
    agrees = name == formats.PRESERVE or is_in(out, name) or not out.count
    check_out_agrees(out.element, element, None if agrees else name)


def check_out_agrees(out: Element, wanted: Element | None, other_format: str | None) -> None:
    if wanted is not None and wanted.name != out.name:
        raise ValueError(f"dtype {wanted.name} contradicts out, which is {out.name}; leave dtype out")
    if other_format:
        raise ValueError(f"memory_format {other_format!r} contradicts the strides of out; leave memory_format out")


@lru_cache(CACHE_SIZE)
def is_in(form: Form, memory_format: str) -> bool:
    formats.check_format(form.shape, memory_format)
    return formats.is_contiguous(form.shape, form.strides, memory_format)


def _options(dtype: Any, memory_format: Any) -> tuple[Element | None, str]:
    return None if dtype is None else as_element(dtype), formats.as_format(memory_format)


@lru_cache(CACHE_SIZE)
def new_recipe(source: Form, phase: int, dims: Ints, dtype: Any, memory_format: Any) -> tuple[Form, Plan | None]:
    """The result's form, and the plan that fills it."""
    flipped_form(source, dims)
    element, name = _options(dtype, memory_format)
    result = dense_form(source, element or source.element.plain, name)
    check_cast(source.element, result.element)
    return result, plan_copy((source, phase), (result, 0), dims) if result.count else None


@lru_cache(CACHE_SIZE)
def _out_recipe(source: Form, source_phase: int, dims: Ints, target: Form, target_phase: int) -> Plan | None:
    """The plan for two arrays that share no memory."""
    added = len(target.shape) - len(source.shape)
    dims = tuple(dim + added for dim in wrap_dims(dims, len(source.shape)))
    check_cast(source.element, target.element)
    source = expanded_form(source, target.shape)
    check_distinct(target)
    return plan_copy((source, source_phase), (target, target_phase), dims) if target.count else None
