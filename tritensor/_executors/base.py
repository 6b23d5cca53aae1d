"""What an executor is."""

from abc import ABC, abstractmethod

from tritensor._arrays.operand import Operand
from tritensor._plan.planner import Plan


class Executor(ABC):
    # False for one that only takes notes. Ops then allocate nothing and write nothing.
    moves_data = True

    @abstractmethod
    def run(self, plan: Plan, source: Operand, target: Operand, flag: Operand | None = None) -> None:
        """Copies source to target or, for a plan with a rule, clears the bool at `flag` if they differ."""


class KernelExecutor(Executor):
    """Runs a plan as one launch for each of its parts."""

    def run(self, plan: Plan, source: Operand, target: Operand, flag: Operand | None = None) -> None:
        for part in plan.parts:
            self.launch(part, source, target, flag)

    @abstractmethod
    def launch(self, plan: Plan, source: Operand, target: Operand, flag: Operand | None) -> None: ...


class PlanLog(Executor):
    """Lists the plans that calls would run."""

    moves_data = False

    def __init__(self) -> None:
        self.plans: list[Plan] = []

    def run(self, plan: Plan, source: Operand, target: Operand, flag: Operand | None = None) -> None:
        self.plans.append(plan)
