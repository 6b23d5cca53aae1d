"""From a plan to a kernel, its arguments and its grid. The GPU, the interpreter and `explain` all start here."""

from importlib import import_module
from typing import Any, NamedTuple

from tritensor._plan.indices import indexer_for
from tritensor._plan.planner import Plan
from tritensor._plan.schedule import MULTIPROCESSORS, Schedule, Setting
from tritensor.kernels import ops

# Enough programs to fill every multiprocessor, and few enough that all of them soon see a mismatch.
_EQUAL_PROGRAMS = 16 * MULTIPROCESSORS


class Variant(NamedTuple):
    """All that a compilation depends on. Nothing else is specialised, so new sizes compile nothing."""

    kernel: Any
    types: tuple[Any, ...]  # of the run-time arguments: pointers first, then nested integers
    alignments: tuple[int, ...]  # bytes, of the source and target pointers
    constants: tuple[Any, ...]
    warps: int


class Launch(NamedTuple):
    variant: Variant
    programs: int
    schedule: Schedule

    @property
    def grid(self) -> tuple[int, int, int]:
        """One axis only: the other two stop at 65,535."""
        return self.programs, 1, 1

    def arguments(self, source: int, target: int, flag: int | None) -> tuple[Any, ...]:
        """The run-time arguments, given the address of each array's first element."""
        schedule = self.schedule
        pointers = source + schedule.source.start, target + schedule.target.start
        return *pointers, *([] if flag is None else [flag]), schedule.blocks, schedule.geometry


def launch_for(plan: Plan, native_float8: bool, setting: Setting) -> Launch:
    schedule = plan.schedule(setting)
    source, target = schedule.source.element, schedule.target.element
    pattern = getattr(import_module(f"tritensor.kernels.{schedule.pattern}"), schedule.pattern)
    pointers = [f"*u{min(8 * element.size, 64)}" for element in (source, target)]
    constants = [pattern, schedule.config, source, target, native_float8, plan.rule or plan.moves_words]
    kernel, programs = ops.copy, schedule.blocks
    if plan.rule is not None:
        kernel, programs = ops.equal, min(programs, _EQUAL_PROGRAMS)
        pointers.append("*u8")

    integers = (schedule.blocks, schedule.geometry)
    types = (*pointers, *_types(integers, f"i{indexer_for(plan.walk).bits}"))
    alignments = tuple(
        vector * side.element.size if side.aligned_to(vector) else 1
        for side, vector in zip((schedule.source, schedule.target), schedule.vectors, strict=True)
    )
    variant = Variant(kernel, types, alignments, tuple(constants), setting.warps)
    return Launch(variant, programs, schedule)


def _types(nest: tuple[Any, ...], integer: str) -> tuple[Any, ...]:
    return tuple(_types(item, integer) if isinstance(item, tuple) else integer for item in nest)
