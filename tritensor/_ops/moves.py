"""`copy`, `flip` and `contiguous`."""

from typing import Any, TypeVar, overload

from tritensor._arrays import kinds
from tritensor._arrays.dtypes import as_element
from tritensor._arrays.operand import Operand
from tritensor._executors.selection import executor_for
from tritensor._layout import formats
from tritensor._layout.arguments import IntsLike, as_ints
from tritensor._layout.layout import Ints
from tritensor._ops.writing import dense_form, run_copy, scratch, write
from tritensor._plan.elements import Element, check_cast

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
    return _move(x, (), dtype, memory_format, out)


@overload
def flip(
    x: Array, dims: IntsLike, *, dtype: Any = None, memory_format: Any = "preserve", out: None = None
) -> Array: ...
@overload
def flip(x: Any, dims: IntsLike, *, dtype: Any = None, memory_format: Any = "preserve", out: Out) -> Out: ...
def flip(x: Any, dims: IntsLike, *, dtype: Any = None, memory_format: Any = "preserve", out: Any = None) -> Any:
    """As `copy`, with the `dims` of `x` reversed in the same pass."""
    return _move(x, as_ints(dims, "dims"), dtype, memory_format, out)


def contiguous(x: Array, memory_format: Any = "contiguous") -> Array:
    """`x` itself if it is already in that format, else a copy that is."""
    form, name = kinds.describe(x).form, formats.as_format(memory_format)
    formats.check_format(form.shape, name)
    return x if formats.is_contiguous(form.shape, form.strides, name) else copy(x, memory_format=name)


def _move(x: Any, dims: Ints, dtype: Any, memory_format: Any, out: Any) -> Any:
    given = kinds.describe(x)
    source = given.flipped(dims) if dims else given
    element = None if dtype is None else as_element(dtype)
    name = formats.as_format(memory_format)
    if out is not None:
        target = kinds.describe(out)
        _check_agrees(target, element, name)
        write(source, target)
        return out

    form = dense_form(given.form, element or given.form.element.plain, name)
    check_cast(given.form.element, form.element)
    if executor_for(given.device).moves_data:
        result, target = kinds.allocate_like(x, form, given.device)
    else:
        result, target = None, scratch(form, given.device)
    run_copy(source, target)
    return result


def _check_agrees(out: Operand, element: Element | None, memory_format: str) -> None:
    form = out.form
    if element is not None and element.name != form.element.name:
        raise ValueError(f"dtype {element.name} contradicts out, which is {form.element.name}; leave dtype out")
    if memory_format != formats.PRESERVE:
        formats.check_format(form.shape, memory_format)
        if form.count and not formats.is_contiguous(form.shape, form.strides, memory_format):
            raise ValueError(
                f"memory_format {memory_format!r} contradicts out, whose strides are {form.strides}; "
                "leave memory_format out"
            )
