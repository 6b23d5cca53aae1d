"""What an executor is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from tritensor._arrays.operand import Operand
from tritensor._plan.plans import Plan

# What a plan's task takes besides its two sides, in the task's order.
Extras = tuple[Operand | float, ...]
# Takes the addresses of the source and the target, and the extras as arguments.
Launcher = Callable[[int, int, tuple[int | float, ...]], None]


class Executor(ABC):
    # False for one that only takes notes. Ops then allocate nothing and write nothing.
    moves_data = True

    @abstractmethod
    def run(self, plan: Plan, source: Operand, target: Operand, extras: Extras = ()) -> None:
        """Does the plan's task. Everything is on one device."""

    def launchers(self, plan: Plan, device: str) -> Sequence[Launcher]:
        """What `run` would call in turn, from an executor that needs only addresses. Any other has none."""
        return ()


class KernelExecutor(Executor):
    """Runs a plan as one launch for each of its parts."""

    def run(self, plan: Plan, source: Operand, target: Operand, extras: Extras = ()) -> None:
        for part in plan.parts:
            self.launch(part, source, target, extras)

    @abstractmethod
    def launch(self, plan: Plan, source: Operand, target: Operand, extras: Extras) -> None: ...


class PlanLog(Executor):
    """Lists the plans that calls would run."""

    moves_data = False

    def __init__(self) -> None:
        self.plans: list[Plan] = []

    def run(self, plan: Plan, source: Operand, target: Operand, extras: Extras = ()) -> None:
        self.plans.append(plan)


def as_arguments(extras: Extras) -> tuple[int | float, ...]:
    return tuple(extra if isinstance(extra, float) else extra.address for extra in extras)
