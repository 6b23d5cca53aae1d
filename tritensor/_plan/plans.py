"""A plan is a walk and a task. Given a setting, it picks the access pattern that suits it."""

from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any

from tritensor._plan.tasks import PLAIN_COPY, Copy, Swap, Task, moves_words, traffic
from tritensor._plan.walk import VECTOR_BYTES, Walk


@dataclass(frozen=True, eq=False)
class Plan:
    walk: Walk
    task: Task = PLAIN_COPY
    # With `samples`, this plan copies the flipped ones, and `rest` the others in the same launch.
    rest: "Plan | None" = None

    @property
    def writes(self) -> bool:
        """Otherwise it only reads its two sides, and sums them up in its first extra."""
        return isinstance(self.task, Copy | Swap)

    @property
    def moves_words(self) -> bool:
        return moves_words(self.walk, self.task)

    @property
    def traffic(self) -> int:
        return traffic(self.walk, self.task)

    @cached_property
    def parts(self) -> tuple["Plan", ...]:
        """What a GPU launches. Where an odd count would cost every block its vectors, the last few go alone."""
        walk = self.walk
        *inner, last = walk.axes
        bulk_size = last.size - last.size % VECTOR_BYTES
        if walk.tracks or not (inner and 0 < bulk_size < last.size and self.large):
            return (self,)
        bulk, tail = (Plan(part, self.task) for part in walk.cut(len(inner), bulk_size))
        return (bulk, tail) if self.schedule().vectors[0] == 1 < bulk.schedule().vectors[0] else (self,)

    @property
    def large(self) -> bool:
        return bool(import_module("tritensor.kernels.schedule").is_large(self.walk.items * self.walk.pair_bytes))

    def schedule(self, *setting: Any) -> Any:
        return import_module("tritensor.kernels.patterns").schedule(self.walk, self.task, *setting)
