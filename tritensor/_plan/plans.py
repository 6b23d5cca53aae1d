"""A plan is a walk and a task. Given a setting, it picks the access pattern that suits it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import prod

from tritensor._plan.block_sizes import doublings_for
from tritensor._plan.indices import indexer_for
from tritensor._plan.patterns import general, interleaved, ragged, rows, spans, tiles
from tritensor._plan.schedule import DEFAULT_SETTING, Problem, Schedule, Setting
from tritensor._plan.tasks import PLAIN_COPY, Copy, Equal, Fingerprint, Swap, Task
from tritensor._plan.walk import VECTOR_BYTES, Walk

# In order of preference. The general pattern takes what is left.
_PROPOSERS = (
    rows.propose,
    interleaved.propose,
    ragged.propose,
    spans.propose_dense,
    interleaved.propose_by_pixel,
    ragged.propose_short,
    tiles.propose,
    spans.propose,
    tiles.propose_sparse,
)
_FEWER_PROPOSERS: dict[type, tuple[Callable[[Problem], Schedule | None], ...]] = {
    # Those that cover the same pairs in each block when source and target change places.
    Swap: (rows.propose, interleaved.propose_symmetric),
    # With one side there is nothing to rearrange, and a pixel's worth of hashes would spill.
    Fingerprint: (rows.propose, ragged.propose),
}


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
        """Whether neighbours on the target's fastest axis may be regrouped without changing the result."""
        walk, task = self.walk, self.task
        if isinstance(task, Copy):
            return walk.source.element is walk.target.element and not task.work and not any(walk.axes[0].tracks)
        return task.packed if isinstance(task, Equal) else isinstance(task, Swap)

    @property
    def traffic(self) -> int:
        """The bytes of the two sides that must be read or written. What is broadcast counts once."""
        walk, task = self.walk, self.task
        source = prod(axis.size for axis in walk.axes if axis.source) * walk.source.element.size
        target = prod(axis.size for axis in walk.axes if axis.target) * walk.target.element.size
        if isinstance(task, Fingerprint) or (isinstance(task, Equal) and task.alias):
            return source
        return (source + target) * (2 if isinstance(task, Swap) else 1)

    @cached_property
    def parts(self) -> tuple["Plan", ...]:
        """What a GPU launches. Where an odd count would cost every block its vectors, the last few go alone."""
        walk = self.walk
        *inner, last = walk.axes
        bulk_size = last.size - last.size % VECTOR_BYTES
        if walk.tracks or not (inner and 0 < bulk_size < last.size and self.problem().large):
            return (self,)
        bulk, tail = (Plan(part, self.task) for part in walk.cut(len(inner), bulk_size))
        return (bulk, tail) if self.schedule().vectors[0] == 1 < bulk.schedule().vectors[0] else (self,)

    def problem(self, setting: Setting = DEFAULT_SETTING) -> Problem:
        return Problem(self.walk, indexer_for(self.walk), self.moves_words, setting, self.task)

    def schedule(self, setting: Setting = DEFAULT_SETTING) -> Schedule:
        usual = self._schedule(setting)
        more = doublings_for(self.walk, self.task, usual)
        return self._schedule(setting._replace(doublings=setting.doublings + more)) if more else usual

    def _schedule(self, setting: Setting) -> Schedule:
        walk, problem = self.walk, self.problem(setting)
        proposers = _FEWER_PROPOSERS.get(type(self.task), _PROPOSERS)
        # Only host arrays can lie between item boundaries, and the interpreter takes those item by item.
        aligned = walk.source.aligned_to(1) and walk.target.aligned_to(1)
        schedules = (propose(problem) for propose in proposers if aligned)
        return next(filter(None, schedules), None) or general.propose(problem)
