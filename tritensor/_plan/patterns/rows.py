"""Both sides share their fastest axis, and it is made of whole aligned vectors."""

from dataclasses import dataclass

from tritensor._layout.formats import is_contiguous
from tritensor._plan.schedule import Problem, Schedule, ceil_div
from tritensor._plan.walk import Axis, in_units, merged

_DIRECTIONS = {1: "read forwards", -1: "read backwards", 0: "one item broadcast along it"}


@dataclass(frozen=True)
class Rows:
    lanes: int
    vector: int
    step: int  # of the source within a vector: 1, -1, or 0 for a broadcast
    pack: int  # above 1, the items are 4-byte words of this many smaller ones
    dense_target: bool


def propose(problem: Problem) -> Schedule | None:
    row = problem.walk.axes[0]
    if row.target != 1 or row.source not in _DIRECTIONS:
        return None
    return _in_vectors(problem, problem.vector) or _in_vectors(problem, problem.vector // 2 or 1)


def _in_vectors(problem: Problem, vector: int) -> Schedule | None:
    walk = problem.walk
    row, *outer = walk.axes
    step = row.source if vector > 1 else 1
    source = walk.source.moved(1 - vector) if step < 0 else walk.source
    read = vector if step else 1
    if not (
        source.fits(read, (axis.source for axis in outer))
        and walk.target.fits(vector, (row.size, *(axis.target for axis in outer)))
    ):
        return None

    axes = merged([Axis(row.size // vector, row.source, 1), *in_units(outer, read, vector)])
    full_block = problem.short_rows or (problem.large and vector == problem.vector)
    count, lanes = walk.items // vector, problem.lanes(vector, halved=not full_block)
    sizes, _, strides = zip(*reversed(axes), strict=True)
    pack = problem.items_per_word if step < 0 else 1
    return Schedule(
        pattern="rows",
        reason=f"the target's fastest axis is whole aligned vectors, with the source {_DIRECTIONS[row.source]}",
        config=Rows(lanes, vector // pack, step, pack, is_contiguous(sizes, strides)),
        geometry=(count, problem.indexer.locator(axes)),
        blocks=ceil_div(count, lanes),
        source=source.packed(pack),
        target=walk.target.packed(pack),
        vectors=(read // pack, vector // pack),
    )
