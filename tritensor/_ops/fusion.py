"""`copy` and `flip` with `scale`, `bias` or `samples`, on arrays that have memory."""

from typing import Any, NamedTuple

from tritensor._arrays import kinds
from tritensor._arrays.dtypes import as_element
from tritensor._arrays.operand import Operand
from tritensor._executors.selection import executor_for
from tritensor._layout import formats
from tritensor._layout.arguments import wrap_dims
from tritensor._layout.layout import Ints
from tritensor._ops import options
from tritensor._ops.moves import check_out
from tritensor._ops.options import Facts
from tritensor._ops.writing import apart_from, check_same_device, check_write, dense_form, note_write, scratch
from tritensor._plan.elements import check_cast
from tritensor._plan.forms import Form, form_of
from tritensor._plan.planner import NUMBER, plan_copy

Option = Operand | float | None


class Fusion(NamedTuple):
    scale: Option = None
    bias: Option = None
    mask: Option = None  # `samples`, with dims added so that it broadcasts
    terms_follow_source: bool = False


def flip(x: Any, dims: Ints, dtype: Any, memory_format: Any, scale: Any, bias: Any, samples: Any, out: Any) -> Any:
    source = kinds.describe(x)
    dims, has_terms = wrap_dims(dims, len(source.form.shape)), scale is not None or bias is not None
    if out is None:
        default = options.default_with_terms(source.form.element) if has_terms else source.form.element.plain
        form = dense_form(
            source.form, default if dtype is None else as_element(dtype), formats.as_format(memory_format)
        )
    else:
        target = kinds.describe(out)
        form = target.form
        check_out(form, dtype, memory_format)
    if has_terms:
        options.check_real(source.form.element, form.element)
    result = Facts(form.shape, form.element, source.device)
    fusion = Fusion(_term("scale", scale, result), _term("bias", bias, result), _mask(samples, source, dims))
    if out is None:
        return into_new(x, source, dims, form, fusion)
    write(source, dims, target, fusion)
    return out


def into_new(x: Any, source: Operand, dims: Ints, form: Form, fusion: Fusion) -> Any:
    check_cast(source.form.element, form.element)
    if executor_for(source.device).moves_data:
        result, target = kinds.kind_of(type(x)).allocate(form, x, source.device)
    else:
        result, target = None, scratch(form, source.device)
    _run(source, dims, target, fusion)
    return result


def write(source: Operand, dims: Ints, target: Operand, fusion: Fusion) -> None:
    """The `dims` are the source's own, and count from the front."""
    check_same_device(source.device, target.device)
    check_write(source, target)
    note_write(target)
    added = len(target.form.shape) - len(source.form.shape)
    scale, bias, mask = (apart_from(target, each) if isinstance(each, Operand) else each for each in fusion[:3])
    _run(apart_from(target, source), tuple(dim + added for dim in dims), target, Fusion(scale, bias, mask))


def _run(source: Operand, dims: Ints, target: Operand, fusion: Fusion) -> None:
    if not target.form.count:
        return
    placed: list[Any] = []
    # With nothing to flip, there is nothing for `samples` to choose.
    given = fusion[:3] if dims else fusion[:2]
    for option in given:
        if isinstance(option, Operand):
            check_same_device(target.device, option.device)
            placed.append(option.expanded(target.form.shape).placed)
        else:
            placed.append(None if option is None else NUMBER)
    plan = plan_copy(source.placed, target.placed, dims, *placed, terms_follow_source=fusion.terms_follow_source)
    executor_for(target.device).run(plan, source, target, tuple(option for option in given if option is not None))


def _term(name: str, term: Any, result: Facts) -> Option:
    if not kinds.is_array(term):
        return None if term is None else options.as_number(name, term)
    array = kinds.describe(term)
    options.check_term(name, _facts(array), result)
    return array


def _mask(samples: Any, source: Operand, dims: Ints) -> Operand | None:
    if samples is None:
        return None
    array = kinds.describe(options.as_samples(samples))
    options.check_samples(_facts(array), _facts(source), dims)
    form, added = array.form, len(source.form.shape) - 1
    return array.seen_as(form_of(form.shape + (1,) * added, form.strides + (0,) * added, form.element))


def _facts(array: Operand) -> Facts:
    return Facts(array.form.shape, array.form.element, array.device)
