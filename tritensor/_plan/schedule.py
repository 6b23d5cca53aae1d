"""What an access pattern is asked, and what it answers."""

from typing import Any, NamedTuple

from tritensor._layout.layout import Ints
from tritensor._plan.indices import Indexer
from tritensor._plan.tasks import Task
from tritensor._plan.walk import VECTOR_BYTES, Side, Walk

# These figures are estimates from how an H100 works. None has been timed on a GPU.
MULTIPROCESSORS = 132
LINE_BYTES = 128
# Bytes read plus written by one block: four 16-byte vectors a thread each way.
_BLOCK_TRAFFIC = 16384
# Below this a call is bound by the host, and a closer fit is not worth another compilation.
_LARGE_TRAFFIC = 4 * 2**20


class Setting(NamedTuple):
    """What tuning may change."""

    warps: int = 4
    doublings: int = 0  # of each thread's share of a block; negative for halvings

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def scale(self, default: int) -> int:
        """A count for one block, given what it is at the default setting."""
        return max(int(default * self.warps / 4 * 2.0**self.doublings), 1)


DEFAULT_SETTING = Setting()
SETTINGS = (DEFAULT_SETTING, Setting(4, -1), Setting(4, 1), Setting(8, -1), Setting(8, 0))


class Problem(NamedTuple):
    walk: Walk
    indexer: Indexer
    words: bool  # items may be regrouped into wider or narrower ones without changing the result
    setting: Setting
    task: Task

    @property
    def large(self) -> bool:
        return self.walk.items * self.walk.pair_bytes >= _LARGE_TRAFFIC

    @property
    def short_rows(self) -> bool:
        """Rows that share their sectors with others, so that a larger block wastes fewer."""
        return self.large and self.walk.axes[0].size * self.walk.source.element.size < LINE_BYTES // 2

    @property
    def items_per_word(self) -> int:
        """How many items may travel as one 4-byte word."""
        return max(4 // self.walk.item_bytes, 1) if self.words else 1

    @property
    def most_single_items(self) -> int:
        """In a block whose items are loaded one by one: each takes registers for its value and its offset."""
        return 4096 * 32 // self.indexer.bits

    @property
    def vector(self) -> int:
        """Sized by the wider side, so that adjacent lanes touch adjacent addresses on both."""
        return VECTOR_BYTES // self.walk.item_bytes

    def lanes(self, items_per_lane: int, *, halved: bool = False) -> int:
        """Lanes in a block: from one to eight a thread."""
        traffic = _BLOCK_TRAFFIC // 2 if halved else _BLOCK_TRAFFIC
        wanted = power_of_two(ceil_div(traffic, items_per_lane * self.walk.pair_bytes))
        return max(self.setting.scale(min(max(wanted, 128), 1024)), self.setting.threads)


class Schedule(NamedTuple):
    """What one access pattern in `kernels/` needs to cover a walk."""

    pattern: str
    reason: str
    config: Any  # compile-time, so it holds no size that changes from step to step
    geometry: tuple[Any, ...]  # run-time integers, nested
    blocks: int
    source: Side  # where each pointer starts
    target: Side
    vectors: tuple[int, int]  # each pointer is aligned to this many of its items
    origins: Ints  # where each track starts


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
