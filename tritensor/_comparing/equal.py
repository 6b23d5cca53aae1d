"""`equal`."""

from typing import Any

from tritensor._arrays import kinds
from tritensor._arrays.devices import CPU, before_read_back
from tritensor._arrays.exports import to_torch
from tritensor._arrays.operand import Operand
from tritensor._executors.selection import executor_for
from tritensor._layout.layout import Ints
from tritensor._ops.writing import (
    check_same_device,
    check_writable,
    may_overlap,
    note_write,
    run_copy,
    same_elements,
    scratch,
)
from tritensor._plan.elements import BOOL, Element, promote
from tritensor._plan.forms import Form, form_of
from tritensor._plan.planner import plan_equal

_FLAG = form_of((), (), BOOL)


def equal(a: Any, b: Any, equal_nan: bool, bitwise: bool, out: Any = None) -> Any:
    first, second = kinds.describe(a, allow_recorded=True), kinds.describe(b, allow_recorded=True)
    check_same_device(first.device, second.device)
    answer = None if out is None else _describe_out(out, first)
    equal_nan, bitwise = bool(equal_nan), bool(bitwise)
    known = _known_answer(first, second, equal_nan, bitwise)
    if answer is None:
        if known is not None:
            return known
        flag = scratch(_FLAG, first.device)
        _compare(first, second, equal_nan, bitwise, flag)
        return _read(flag)

    if known is not None:
        _set(answer, known)
    elif may_overlap(answer, first) or may_overlap(answer, second):
        flag = scratch(_FLAG, first.device)
        _compare(first, second, equal_nan, bitwise, flag)
        run_copy(flag, answer)
    else:
        _compare(first, second, equal_nan, bitwise, answer)
    note_write(answer)
    return out


def check_flag(shape: Ints, element: Element) -> None:
    if element.name != "bool":
        raise TypeError(f"out has dtype {element.name}; pass a 0-d bool array")
    if shape:
        raise ValueError(f"out has shape {shape}; pass a 0-d bool array")


def _describe_out(out: Any, beside: Operand) -> Operand:
    answer = kinds.describe(out)
    check_flag(answer.form.shape, answer.form.element)
    check_same_device(beside.device, answer.device)
    check_writable(answer)
    return answer


def _known_answer(first: Operand, second: Operand, equal_nan: bool, bitwise: bool) -> bool | None:
    """The answer, where it takes no read."""
    one, other = first.form, second.form
    if one.shape != other.shape or (bitwise and one.element.name != other.element.name):
        return False
    nan_matters = promote(one.element, other.element).has_nan and not (equal_nan or bitwise)
    if not one.count or (not nan_matters and same_elements(first, second)):
        return True
    return None


def _compare(first: Operand, second: Operand, equal_nan: bool, bitwise: bool, flag: Operand) -> None:
    # The walk follows the second operand's addresses, and the fastest patterns want those dense.
    if _fills_its_span(first.form) and not _fills_its_span(second.form):
        first, second = second, first
    plan = plan_equal(first.placed, second.placed, equal_nan, bitwise, same_elements(first, second))
    _set(flag, True)
    executor_for(flag.device).run(plan, first, second, (flag,))


def _fills_its_span(form: Form) -> bool:
    return form.high - form.low == form.count * form.element.size


def _set(flag: Operand, value: bool) -> None:
    if not executor_for(flag.device).moves_data:
        return
    if flag.device == CPU:
        flag.ndarray()[...] = value
    else:
        to_torch(flag).fill_(value)


def _read(flag: Operand) -> bool | None:
    if not executor_for(flag.device).moves_data:
        return None
    before_read_back.get()()
    return bool(flag.owner.item())
