"""The fallback, which takes any walk."""

from dataclasses import dataclass

from tritensor._plan.indices import Indexer
from tritensor._plan.schedule import Schedule, ceil_div, lanes_per_block
from tritensor._plan.walk import Walk


@dataclass(frozen=True)
class General:
    lanes: int


def propose(walk: Walk, indexer: Indexer, words: bool) -> Schedule:
    lanes = lanes_per_block(walk, 1)
    return Schedule(
        pattern="general",
        reason="no faster pattern fits, so each item is located on its own",
        config=General(lanes),
        geometry=(walk.items, indexer.locator(walk.axes)),
        blocks=ceil_div(walk.items, lanes),
        source=walk.source,
        target=walk.target,
        vectors=(1, 1),
    )
