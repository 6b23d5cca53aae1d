"""Both sides share their fastest axis, and it is made of whole aligned vectors."""

from dataclasses import dataclass

from tritensor._plan.indices import Indexer
from tritensor._plan.schedule import Schedule, ceil_div, full_vector, lanes_per_block
from tritensor._plan.walk import Axis, Walk, in_units, merged


@dataclass(frozen=True)
class Rows:
    lanes: int
    vector: int
    reverse: bool


def propose(walk: Walk, indexer: Indexer, words: bool) -> Schedule | None:
    row, *outer = walk.axes
    if row.target != 1 or abs(row.source) != 1:
        return None
    widest = full_vector(walk)
    for vector in (widest, widest // 2 or 1):
        reverse = row.source < 0 and vector > 1
        source = walk.source.moved(1 - vector) if reverse else walk.source
        if (
            row.size % vector == 0
            and source.aligned_to(vector)
            and walk.target.aligned_to(vector)
            and all(axis.source % vector == 0 == axis.target % vector for axis in outer)
        ):
            break
    else:
        return None

    axes = merged([Axis(row.size // vector, row.source, 1), *in_units(outer, vector, vector)])
    count, lanes = walk.items // vector, lanes_per_block(walk, vector)
    return Schedule(
        pattern="rows",
        reason=f"both sides share an aligned fastest axis, read {'backwards' if row.source < 0 else 'forwards'}",
        config=Rows(lanes, vector, reverse),
        geometry=(count, indexer.locator(axes)),
        blocks=ceil_div(count, lanes),
        source=source,
        target=walk.target,
        vectors=(vector, vector),
    )
