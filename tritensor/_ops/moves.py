"""`copy`, `flip` and `contiguous`."""

from functools import lru_cache
from typing import Any, TypeVar, overload

from tritensor._arrays import kinds
from tritensor._arrays.dtypes import as_element
from tritensor._arrays.operand import Operand, flipped_form
from tritensor._executors.selection import executor_for
from tritensor._layout import formats
from tritensor._layout.arguments import IntsLike, as_ints
from tritensor._layout.layout import Ints
from tritensor._ops.writing import dense_form, run_copy, scratch, write
from tritensor._plan.elements import Element, check_cast
from tritensor._plan.forms import CACHE_SIZE, Form
from tritensor._plan.planner import Plan, plan_copy
from tritensor._plan.walk import VECTOR_BYTES

Array = TypeVar("Array")
Out = TypeVar("Out")


@overload
def copy(x: Array, *, dtype: Any = None, memory_format: Any = "preserve", out: None = None) -> Array: ...
@overload
def copy(x: Any, *, dtype: Any = None, memory_format: Any = "preserve", out: Out) -> Out: ...
def copy(x: Any, *, dtype: Any = None, memory_format: Any = "preserve", out: Any = None) -> Any:
    """A copy of `x`, restrided and cast in one pass. It is the same kind of array as `x`, or `out` itself.

    `out` is any writable view that `x` broadcasts to. Where the two overlap, `x` is read first.
    """
    return flip(x, (), dtype=dtype, memory_format=memory_format, out=out)


@overload
def flip(
    x: Array, dims: IntsLike, *, dtype: Any = None, memory_format: Any = "preserve", out: None = None
) -> Array: ...
@overload
def flip(x: Any, dims: IntsLike, *, dtype: Any = None, memory_format: Any = "preserve", out: Out) -> Out: ...
def flip(x: Any, dims: IntsLike, *, dtype: Any = None, memory_format: Any = "preserve", out: Any = None) -> Any:
    """As `copy`, with the `dims` of `x` reversed in the same pass."""
    kind = kinds.kind_of(type(x))
    source, dims = kind.describe(x, False), as_ints(dims, "dims")
    if out is None:
        return _into_new(x, kind, source, dims, dtype, memory_format)
    return _into_out(source.flipped(dims), dtype, memory_format, out)


def contiguous(x: Array, memory_format: Any = "contiguous") -> Array:
    """`x` itself if it is already in that format, else a copy that is."""
    kind = kinds.kind_of(type(x))
    source, name = kind.describe(x, False), formats.as_format(memory_format)
    result: Array = x if _is_in(source.form, name) else _into_new(x, kind, source, (), None, name)
    return result


@lru_cache(CACHE_SIZE)
def _is_in(form: Form, memory_format: str) -> bool:
    formats.check_format(form.shape, memory_format)
    return formats.is_contiguous(form.shape, form.strides, memory_format)


def _into_out(source: Operand, dtype: Any, memory_format: Any, out: Any) -> Any:
    target = kinds.describe(out)
    _check_agrees(target.form, *_options(dtype, memory_format))
    write(source, target)
    return out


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
    flipped, distance = flipped_form(source, dims)
    element, name = _options(dtype, memory_format)
    result = dense_form(source, element or source.element.plain, name)
    check_cast(source.element, result.element)
    if not result.count:
        return result, None
    walk = plan_copy(flipped, result, (phase + distance) % VECTOR_BYTES, 0).walk
    # Counted from the unflipped array's address, so that the call need not make a flipped view.
    return result, Plan(walk._replace(source=walk.source._replace(start=walk.source.start + distance)))


def _check_agrees(out: Form, element: Element | None, memory_format: str) -> None:
    if element is not None and element.name != out.element.name:
        raise ValueError(f"dtype {element.name} contradicts out, which is {out.element.name}; leave dtype out")
    if memory_format != formats.PRESERVE and not _is_in(out, memory_format) and out.count:
        raise ValueError(
            f"memory_format {memory_format!r} contradicts out, whose strides are {out.strides}; leave memory_format out"
        )
