"""Running a move on arrays that have memory. All that depends on their forms alone is one cached look-up."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from numbers import Complex, Integral, Real
from typing import Any, NamedTuple

import numpy as np

from tritensor._arrays import kinds
from tritensor._arrays.dtypes import numpy_dtype
from tritensor._arrays.kinds import kind_of
from tritensor._arrays.operand import Operand
from tritensor._moves import planner
from tritensor._moves.move import NO_EXTRAS, ROLES, Check, Extras, Move, as_number
from tritensor._moves.watching import Call, notify, watchers
from tritensor._numpy.casts import cast, resolve
from tritensor._plan.elements import ELEMENTS, Element
from tritensor._plan.forms import CACHE_SIZE, VECTOR_BYTES, Form, form_of
from tritensor._plan.regions import Plan
from tritensor._selection import executor_for
from tritensor._types import Array

_KINDS_OF_NUMBER = (Integral | np.bool_, int), (Real, float), (Complex, complex), (np.generic, float)


class _Planned(NamedTuple):
    move: Move
    result: Form
    plan: Plan
    in_place: Plan | None  # if the one source should turn out to be the target itself


def run(
    check: Check,
    options: tuple[Any, ...],
    sources: Sequence[Any],
    extras: Extras = NO_EXTRAS,
    out: Any = None,
) -> Array:
    """As `route.run`. It also takes operands in place of arrays, where there is an `out`."""
    arrays, forms = [], []
    for source in sources:
        operand = kind_of(type(source)).describe(source)
        arrays.append(operand)
        forms.append(operand.form)
    extra_forms = extras
    if extras is not NO_EXTRAS:
        extras = described(extras, lambda array: kind_of(type(array)).describe(array))
        extra_forms = extras.map(_form_of_extra)
    target = None if out is None else kind_of(type(out)).describe(out)
    try:
        planned = planned_for(check, options, extra_forms, target and target.form, *forms)
    except TypeError:
        # An option that cannot be hashed deserves its own message.
        check(forms, extra_forms, target and target.form, *options)
        raise
    if planned is None:
        return sources[0]  # type: ignore[no-any-return]

    plan, executor = planned.plan, executor_for(forms[0].device)
    values = () if extras is NO_EXTRAS else _extra_values(extras, forms[0].element)
    if target is None:
        out, target = executor.allocate(planned.result, sources[0])
        if target.address % VECTOR_BYTES:
            return run(check, options, sources, extras, out)
    else:
        if not target.writable:
            check_writable(target)
        for each in (*arrays, *values):
            if type(each) is Operand and each.may_overlap(target):
                plan, arrays, values = _despite_overlap(planned, arrays, extras, target)
                break
        # First, so that autograd knows even if the write is interrupted.
        executor.note_write(target)
    if watchers:
        notify(Call(planned.move, forms, extra_forms, planned.result))
    if plan.regions:
        arrays.append(target)
        executor.run(plan, arrays, values)
    if target.owner is not out and isinstance(out, np.ndarray):
        # It has foreign byte order, say, and the operand is a copy.
        out[...] = target.owner
    return out  # type: ignore[no-any-return]


def check_writable(target: Operand) -> None:
    if not target.writable:
        raise ValueError(f"the output of shape {target.form.shape} is read-only; pass a writable array")


def packed(source: Operand) -> Operand:
    """A dense copy on the same device."""
    executor = executor_for(source.device)
    copy = executor.scratch(source.form.packed())
    if source.form.count:
        executor.run(planner.plan_copy(source.form, copy.form), [source, copy])
    return copy


def described(extras: Extras, describe: Callable[[Any], object]) -> Extras:
    """With its numbers as Python's own, and each array as `describe` gives it."""

    def one(role: str, value: object) -> object:
        if kinds.is_array(value) or isinstance(value, Operand):
            return describe(value)
        if role in ("scale", "bias"):
            return value if type(value) is float else as_number(role, value)
        name = "lengths" if role == "starts" else role
        raise TypeError(f"{name} must be an array, not {type(value).__name__}; use torch.tensor or np.asarray")

    return extras.map(one)._replace(fill=None if extras.fill is None else _as_fill(extras.fill))


def _as_fill(value: Any) -> complex:
    if type(value) in (int, float, complex):
        return value  # type: ignore[no-any-return]
    for kind, plain in _KINDS_OF_NUMBER:
        if isinstance(value, kind) and not isinstance(value, str | bytes):
            return plain(value)  # type: ignore[arg-type]
    raise TypeError(f"fill must be one number, not {type(value).__name__}")


@lru_cache(CACHE_SIZE)
def planned_for(
    check: Check, options: tuple[Any, ...], extras: Extras, out: Form | None, *sources: Form
) -> _Planned | None:
    move = check(sources, extras, out, *options)
    if move is None:
        return None
    result = out or form_of(
        move.shape, move.strides([form.layout for form in sources]), move.element, sources[0].device
    )
    plan = planner.plan_move(move, sources, extras, result)
    return _Planned(move, result, plan, None if out is None else planner.plan_in_place(move, sources, extras, out))


def _form_of_extra(role: str, extra: Operand | float) -> Form | float:
    """A term's value is no part of the plan."""
    return extra.form if isinstance(extra, Operand) else 0.0


def _extra_values(extras: Extras, source: Element) -> tuple[Operand | float | int, ...]:
    values = tuple([extra for extra in extras[:-1] if extra is not None])
    return values if extras.fill is None else (*values, *_bits_of(extras.fill, source))


def _bits_of(number: complex, element: Element) -> tuple[int, int]:
    """As it would lie in the source's memory, in two 64-bit halves."""
    if isinstance(number, int) and not -(2**63) <= number < 2**64:
        number = as_number("fill", number)
    given, stored = np.array([number]), np.zeros(2, np.int64)
    if element.kind != "bits":
        with np.errstate(all="ignore"):
            item = resolve(cast(given, ELEMENTS[given.dtype.name], element), element)
        stored.view(numpy_dtype(element.name))[:1] = item
    return int(stored[0]), int(stored[1])


def _despite_overlap(
    planned: _Planned, sources: list[Operand], extras: Extras, target: Operand
) -> tuple[Plan, list[Operand], tuple[Operand | float | int, ...]]:
    """The plan and its arguments, for the same result as if every input were read before the first write."""
    if planned.in_place and sources[0].address == target.address:
        return planned.in_place, sources, ()
    inputs = [*sources, *extras]
    for place, operand in enumerate(inputs):
        if isinstance(operand, Operand) and operand.may_overlap(target):
            role = place if place < len(sources) else ROLES[place - len(sources)]
            if not planner.reads_where_it_writes(planned.plan, role, operand.address - target.address):
                inputs[place] = packed(operand)
    sources, extras = inputs[: len(sources)], Extras(*inputs[len(sources) :])
    extra_forms = extras.map(_form_of_extra)
    forms = [source.form for source in sources]
    again = planned_for(already_checked, (planned.move,), extra_forms, target.form, *forms)
    assert again is not None
    return again.plan, sources, _extra_values(extras, forms[0].element)


def already_checked(sources: Sequence[Form], extras: Extras, out: Form | None, move: Move) -> Move:
    return move
