"""A plan is a list of regions. Each is a walk over a box of the call's arrays, and a task for every pair of items.

Rolling `[a, b, c, d, e]` by 2 is two regions: one copies `a, b, c` to places 2 to 4, and one `d, e` to places 0 and 1.
"""

from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from tritensor._layout.layout import Ints
from tritensor._plan.tasks import Copy, Swap, Task, traffic
from tritensor._plan.walk import Axis, Walk


class Window(NamedTuple):
    """One dim of a region that may hang over an end of its source.

    Position `p` of the region reads index `start + p` of the source, which is inside if it lies in [0, extent).
    With per-sample values, each sample adds `sign * clamp(value, lowest, highest)` to its start.
    """

    size: int
    extent: int
    start: int = 0
    sign: int = 0
    lowest: int = 0
    highest: int = 0
    # Filled in by the planner.
    column: int = 0  # items from a sample's first value to this window's
    source_step: int = 0  # bytes that the source moves for each unit of the start
    extra_steps: Ints = ()  # items that each extra array moves


class Region(NamedTuple):
    walk: Walk
    task: Task
    source: int = 0  # which of the call's arrays it reads; the target is the last
    windows: tuple[Window, ...] = ()
    # With per-sample values, the walk covers one sample, and is repeated along these axes. Their strides count bytes
    # on the two sides, and items in each extra array.
    batch: tuple[Axis, ...] = ()
    extra_starts: Ints = ()  # items from each extra's address to the first sample's, if not 0
    # Where windows may overhang, loads keep within these bytes from the source's address.
    fence: range = range(0)

    @property
    def samples(self) -> int:
        return prod(axis.size for axis in self.batch)

    @property
    def chooses(self) -> bool:
        return isinstance(self.task, Copy) and self.task.chooses

    @property
    def traffic(self) -> int:
        """The bytes that it must read and write. Regions that choose their items come in pairs, and count half."""
        return traffic(self.walk, self.task) * self.samples // (2 if self.chooses else 1)


@dataclass(frozen=True, eq=False)
class Plan:
    """Its regions have tasks of one class. No two write the same item, so they may run in any order, or at once."""

    regions: tuple[Region, ...]
    # What each executor has worked out from them, which so lasts just as long as the plan is cached.
    prepared: dict[object, Any] = field(default_factory=dict, repr=False)

    @property
    def writes(self) -> bool:
        """Otherwise it only reads its two sides, and sums them up in its first extra."""
        return isinstance(self.regions[0].task, Copy | Swap)

    @property
    def traffic(self) -> int:
        return sum(region.traffic for region in self.regions)


def plan_of(task: Task, *walks: Walk) -> Plan:
    return Plan(tuple(Region(walk, task) for walk in walks))
