"""From a plan to a kernel, its arguments and its grid. The GPU, the interpreter and `explain` all start here."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any, NamedTuple

from tritensor._layout.layout import Ints
from tritensor._plan.elements import Element
from tritensor._plan.plans import Plan
from tritensor._plan.tasks import Copy
from tritensor._plan.walk import VECTOR_BYTES
from tritensor.kernels import moves
from tritensor.kernels.schedule import MULTIPROCESSORS, Schedule, Setting, rebuilt

# Enough programs to fill every multiprocessor, and few enough that all of them soon see a mismatch.
_REDUCING_PROGRAMS = 16 * MULTIPROCESSORS


class Variant(NamedTuple):
    """All that a compilation depends on. Nothing else is specialised, so new sizes compile nothing."""

    kernel: Any
    types: tuple[Any, ...]  # of the run-time arguments, nested as they are
    alignments: tuple[tuple[Ints, int], ...]  # a pointer's place in that nest, and its alignment in bytes
    constants: tuple[Any, ...]
    warps: int


class Launch(NamedTuple):
    variant: Variant
    programs: int
    schedule: Schedule
    rest: Schedule | None = None  # for the samples that are not flipped

    @property
    def grid(self) -> tuple[int, int, int]:
        """One axis only: the other two stop at 65,535."""
        return self.programs, 1, 1

    def arguments(self, source: int, target: int, extras: tuple[int | float, ...]) -> tuple[Any, ...]:
        """The run-time arguments, given the address of each array's first element."""
        own = _arguments(self.schedule, source, target)
        return *own[:2], extras, *([_arguments(self.rest, source, target)] if self.rest else []), *own[2:]


def launch_for(plan: Plan, native_float8: bool, setting: Setting) -> Launch:
    task, schedule = plan.task, plan.schedule(setting)
    source, target, *integers = _types(schedule)
    extras = tuple(_pointer(element) if element else "fp64" for element in task.extras)
    alignments = *_side_alignments(schedule), *_term_alignments(plan)
    constants = *_pattern(schedule), native_float8, task
    if plan.rest:
        rest = plan.rest.schedule(setting)
        types = source, target, extras, _types(rest), *integers
        alignments += tuple(((3, *place), size) for place, size in _side_alignments(rest))
        variant = Variant(
            moves.samples, types, alignments, (*constants, *_pattern(rest), plan.rest.task), setting.warps
        )
        return Launch(variant, max(schedule.blocks, rest.blocks), schedule, rest)

    kernel = getattr(moves if plan.writes else import_module(f"tritensor.kernels.{task.kernel}"), task.kernel)
    variant = Variant(kernel, (source, target, extras, *integers), alignments, constants, setting.warps)
    return Launch(variant, schedule.blocks if plan.writes else min(schedule.blocks, _REDUCING_PROGRAMS), schedule)


def _arguments(schedule: Schedule, source: int, target: int) -> tuple[Any, ...]:
    pointers = source + schedule.source.start, target + schedule.target.start
    return *pointers, schedule.blocks, schedule.geometry, schedule.origins


def _types(schedule: Schedule) -> tuple[Any, ...]:
    integer = f"i{schedule.bits}"

    def typed(nest: tuple[Any, ...]) -> tuple[Any, ...]:
        return rebuilt(nest, (typed(item) if isinstance(item, tuple) else integer for item in nest))

    return _pointer(schedule.source.element), _pointer(schedule.target.element), *typed(_arguments(schedule, 0, 0)[2:])


def _pointer(element: Element) -> str:
    return f"*u{min(8 * element.size, 64)}"


def _pattern(schedule: Schedule) -> tuple[Any, ...]:
    return schedule.kernel, schedule.config, schedule.source.element, schedule.target.element


def _side_alignments(schedule: Schedule) -> Iterator[tuple[Ints, int]]:
    for place, (side, vector) in enumerate(zip((schedule.source, schedule.target), schedule.vectors, strict=True)):
        yield (place,), vector * side.element.size if side.aligned_to(vector) else 1


def _term_alignments(plan: Plan) -> Iterator[tuple[Ints, int]]:
    """A term's pointer is its array's address, wherever the walk starts."""
    for term in plan.task.terms if isinstance(plan.task, Copy) else ():
        if term.element:
            side = plan.walk.tracks[term.track]
            if (side.phase - side.start) % VECTOR_BYTES == 0:
                yield (2, term.extra), VECTOR_BYTES
