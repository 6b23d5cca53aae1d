"""`copy`, `flip`, `flip_` and `contiguous`, on arrays that have memory."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from tritensor._arrays import kinds
from tritensor._arrays.dtypes import as_element
from tritensor._arrays.operand import Operand
from tritensor._executors.selection import executor_for
from tritensor._layout import formats
from tritensor._layout.layout import Ints
from tritensor._ops.writing import check_writable, dense_form, note_write, run_copy, scratch, write
from tritensor._plan.elements import Element, check_cast
from tritensor._plan.forms import CACHE_SIZE, Form, flipped_form
from tritensor._plan.planner import plan_copy, plan_flip_in_place
from tritensor._plan.plans import Plan
from tritensor._plan.walk import VECTOR_BYTES


def into_new(x: Any, dims: Ints, dtype: Any, memory_format: Any) -> Any:
    kind = kinds.kind_of(type(x))
    return _into_new(x, kind, kind.describe(x, False), dims, dtype, memory_format)


def into_out(x: Any, dims: Ints, dtype: Any, memory_format: Any, out: Any) -> Any:
    write(kinds.describe(x).flipped(dims), describe_out(out, dtype, memory_format))
    return out


def contiguous(x: Any, memory_format: Any) -> Any:
    kind = kinds.kind_of(type(x))
    source, name = kind.describe(x, False), formats.as_format(memory_format)
    return x if _is_in(source.form, name) else _into_new(x, kind, source, (), None, name)


def flip_in_place(array: Operand, dims: Ints, once_checked: Callable[[], None] = lambda: None) -> None:
    flipped_form(array.form, dims)
    check_writable(array)
    once_checked()
    for plan in plan_flip_in_place(array.placed, dims) if array.form.count else ():
        executor_for(array.device).run(plan, array, array)
    note_write(array)


def describe_out(out: Any, dtype: Any, memory_format: Any) -> Operand:
    target = kinds.describe(out)
    form, (element, name) = target.form, _options(dtype, memory_format)
    agrees = name == formats.PRESERVE or _is_in(form, name) or not form.count
    check_out_agrees(form.element, element, None if agrees else name)
    return target


def check_out_agrees(out: Element, wanted: Element | None, other_format: str | None) -> None:
    if wanted is not None and wanted.name != out.name:
        raise ValueError(f"dtype {wanted.name} contradicts out, which is {out.name}; leave dtype out")
    if other_format:
        raise ValueError(f"memory_format {other_format!r} contradicts the strides of out; leave memory_format out")


@lru_cache(CACHE_SIZE)
def _is_in(form: Form, memory_format: str) -> bool:
    formats.check_format(form.shape, memory_format)
    return formats.is_contiguous(form.shape, form.strides, memory_format)


def _into_new(x: Any, kind: kinds.Kind, source: Operand, dims: Ints, dtype: Any, memory_format: Any) -> Any:
    try:
        form, plan = _recipe(source.form, source.address % VECTOR_BYTES, dims, dtype, memory_format)
    except TypeError:
        # An option that cannot be hashed deserves its own message.
        _options(dtype, memory_format)
        raise
    device = source.device
    executor = executor_for(device)
    result, target = kind.allocate(form, x, device) if executor.moves_data else (None, scratch(form, device))
    if plan and target.address % VECTOR_BYTES == 0:
        executor.run(plan, source, target)
    else:
        run_copy(source.flipped(dims), target)
    return result


def _options(dtype: Any, memory_format: Any) -> tuple[Element | None, str]:
    return None if dtype is None else as_element(dtype), formats.as_format(memory_format)


@lru_cache(CACHE_SIZE)
def _recipe(source: Form, phase: int, dims: Ints, dtype: Any, memory_format: Any) -> tuple[Form, Plan | None]:
    """The result's form and the plan that fills it, in one look-up: small arrays are bound by the time of this call."""
    flipped_form(source, dims)
    element, name = _options(dtype, memory_format)
    result = dense_form(source, element or source.element.plain, name)
    check_cast(source.element, result.element)
    return result, plan_copy((source, phase), (result, 0), dims) if result.count else None
