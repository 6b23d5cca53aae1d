"""Running a move on arrays that have memory. All that depends on their forms alone is one look-up in the call cache."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tritensor._arrays import numpy_arrays
from tritensor._arrays.kinds import kind_of
from tritensor._arrays.operand import NoMemory, Operand
from tritensor._arrays.untraced import torch_internals
from tritensor._caches import WeighedCache
from tritensor._moves import planner
from tritensor._moves.extras import EXTRAS, NO_EXTRAS, Extras, described
from tritensor._moves.move import Check, Move, check_distinct
from tritensor._moves.watching import Call, notify, watchers
from tritensor._plan.forms import VECTOR_BYTES, Form
from tritensor._plan.regions import Plan
from tritensor._selection import executor_for
from tritensor._types import Array

# Tells autograd of a move before it is made. It takes the sources, the extras, the result, and whether that is new.
Recorder = Callable[[Move, Sequence[Any], Extras, Any, bool], None]


class _Planned(NamedTuple):
    move: Move | None  # None if the source is the result
    result: Form
    plan: Plan
    in_place: Plan | None  # if the one source should turn out to be the target itself


# By the op, its options and the form of every array. A call weighs as much as it has arrays and regions, so this
# holds 2,048 plain ones, or a few joins of a thousand parts.
calls = WeighedCache[_Planned](4096)


def run_unless_traced(
    check: Check, options: tuple[Any, ...], sources: Sequence[Any], extras: Extras, out: Any, record: Recorder
) -> Array | None:
    """None if the call must become an operator. Eager autograd needs none: `record` tells it of the call."""
    torch = sys.modules.get("torch")
    if torch is None:
        return run(check, options, sources, extras, out)
    if torch.compiler.is_dynamo_compiling() or (internals := torch_internals()).dynamo_is_watching():
        return None
    watcher = internals.watcher_of((*sources, *extras.values(), out))
    if watcher is internals.DISPATCHER:
        return None
    try:
        return run(check, options, sources, extras, out, record if watcher else None)
    except NoMemory:
        # Asking beforehand whether each tensor has memory would cost every call a tenth of its time.
        return None


def run(
    check: Check,
    options: tuple[Any, ...],
    sources: Sequence[Any],
    extras: Extras = NO_EXTRAS,
    out: Any = None,
    record: Recorder | None = None,
) -> Array:
    """As `route.run`. It also takes operands in place of arrays."""
    inputs = [kind_of(type(source)).describe(source) for source in sources]
    operands = described(extras, _describe) if extras else extras
    target = None if out is None else _describe(out)
    planned = _planned(check, options, inputs, operands, target)
    move, result, plan, _ = planned
    if move is None:
        return _as_it_is(sources[0], inputs[0])

    executor, arguments = executor_for(result.device), _arguments(operands, inputs[0].form) if operands else ()
    is_new = target is None
    if target is None:
        out, target = executor.allocate(result, sources[0])
    else:
        _check_target(out, target, move)
    if record:
        record(move, sources, operands and _owners(operands), out, is_new)
    if watchers:
        notify(Call(move, [each.form for each in inputs], _forms(operands), result))

    if not is_new:
        for each in (*inputs, *arguments):
            if type(each) is Operand and each.may_overlap(target):
                plan, inputs, arguments = _despite_overlap(planned, inputs, operands, target)
                break
        # First, so that autograd knows even if the write is interrupted.
        executor.note_write(target)
    elif target.address % VECTOR_BYTES:
        # The plan is for aligned memory, which a custom allocator need not give.
        plan = _planned(already_checked, (move,), inputs, operands, _describe(out)).plan
    if plan.regions:
        inputs.append(target)
        executor.run(plan, inputs, arguments)
    if not is_new and _is_copy(target, out):
        out[...] = target.owner
    return out  # type: ignore[no-any-return]


def already_checked(sources: Sequence[Form], extras: Extras, out: Form | None, move: Move) -> Move:
    return move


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


def _planned(
    check: Check, options: tuple[Any, ...], inputs: list[Operand], extras: Extras, target: Operand | None
) -> _Planned:
    out = target and target.form
    facts: list[object] = [check, options, out]
    for source in inputs:
        facts.append(source.form)
    for name, value in extras.items():
        facts += name, type(value) is Operand and value.form
    key = tuple(facts)
    try:
        planned = calls.get(key)
    except TypeError:
        # An option that cannot be hashed is a wrong one, which the check will name.
        planned = None
    if planned is None:
        planned = _plan(check, options, [source.form for source in inputs], _forms(extras), out)
        calls.put(key, planned, len(inputs) + len(planned.plan.regions))
    return planned


def _plan(check: Check, options: tuple[Any, ...], sources: list[Form], extras: Extras, out: Form | None) -> _Planned:
    move = check(sources, extras, out, *options)
    if move is None:
        return _Planned(None, sources[0], Plan(()), None)
    result = out or Form(move.shape, move.strides([form.layout for form in sources]), move.element, sources[0].device)
    plan = planner.plan_move(move, sources, extras, result)
    return _Planned(move, result, plan, out and planner.plan_in_place(move, sources, extras, out))


def _describe(array: object) -> Operand:
    return kind_of(type(array)).describe(array)


def _forms(extras: Extras) -> Extras:
    return {name: value.form if type(value) is Operand else value for name, value in extras.items()}


def _owners(extras: Extras) -> Extras:
    return {name: value.owner if type(value) is Operand else value for name, value in extras.items()}


def _arguments(extras: Extras, source: Form) -> Sequence[Operand | float]:
    arguments: list[Operand | float] = []
    for name, value in extras.items():
        arguments += (value,) if type(value) is Operand else EXTRAS[name].arguments(value, source.element)
    return arguments


def _despite_overlap(
    planned: _Planned, inputs: list[Operand], extras: Extras, target: Operand
) -> tuple[Plan, list[Operand], Sequence[Operand | float]]:
    """The plan and its arguments, for the same result as if every input were read before the first write."""
    if planned.in_place and inputs[0].address == target.address:
        return planned.in_place, inputs, ()

    def set_aside(role: int | str, value: Any) -> Any:
        if type(value) is not Operand or not value.may_overlap(target):
            return value
        is_harmless = planner.reads_where_it_writes(planned.plan, role, value.address - target.address)
        return value if is_harmless else packed(value)

    inputs = [set_aside(place, source) for place, source in enumerate(inputs)]
    extras = {name: set_aside(name, value) for name, value in extras.items()}
    again = _planned(already_checked, (planned.move,), inputs, extras, target)
    return again.plan, inputs, _arguments(extras, inputs[0].form)


def _is_copy(operand: Operand, array: object) -> bool:
    """A NumPy array that no kernel can read, as with foreign byte order, is described by a copy."""
    return operand.owner is not array and isinstance(array, np.ndarray)


def _as_it_is(source: Any, operand: Operand) -> Array:
    """The check found the operand in the format that was asked for. An array behind a copy need not be."""
    if _is_copy(operand, source) and not numpy_arrays.has_same_strides(source, operand.owner):
        return np.asarray(operand.owner)
    return source  # type: ignore[no-any-return]


def _check_target(out: Any, target: Operand, move: Move) -> None:
    """What the form of `out` does not tell."""
    check_writable(target)
    if _is_copy(target, out) and not numpy_arrays.has_same_strides(out, target.owner):
        check_distinct(numpy_arrays.form_of_bytes(out))
        if move.order is not None:
            raise ValueError(f"memory_format contradicts out, whose strides are {out.strides} bytes; leave it out")
