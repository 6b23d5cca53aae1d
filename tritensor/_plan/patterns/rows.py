"""Both sides share their fastest axis, and it is made of whole aligned vectors."""

from dataclasses import dataclass
from itertools import takewhile
from math import prod

from tritensor._layout.formats import is_contiguous
from tritensor._layout.layout import Ints
from tritensor._plan.schedule import Problem, Schedule, ceil_div
from tritensor._plan.tasks import Compare, Fingerprint, Swap
from tritensor._plan.walk import Axis, Walk, in_units, merged

Axes = tuple[Axis, ...]

_DIRECTIONS = {1: "read forwards", -1: "read backwards", 0: "one item broadcast along it"}
# At least, because a slab's last block may be nearly empty.
_BLOCKS_PER_SLAB = 4


@dataclass(frozen=True)
class Rows:
    lanes: int
    vector: int
    step: int  # of the source within a vector: 1, -1, or 0 for a broadcast
    pack: int  # above 1, the items are 4-byte words of this many smaller ones
    dense_target: bool
    whole: bool  # no block is cut short
    track_units: Ints  # above 1 for a track that is whole aligned vectors too, and counts those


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

    units = tuple(vector if _runs_in_vectors(walk, track, vector) else 1 for track in range(len(walk.tracks)))
    by_vector = in_units([row.stepped(vector, row.size // vector), *outer], read, vector)
    axes = merged(axis._replace(tracks=_divided(axis.tracks, units)) for axis in by_vector)
    full_block = problem.short_rows or (problem.large and vector == problem.vector)
    lanes, indexer = problem.lanes(vector, halved=not full_block), problem.indexer
    axes, over_slabs = _slabs(axes, lanes) if problem.large else (axes, ())
    count = _count(axes)
    blocks = ceil_div(count, lanes)
    slabs = (indexer.divisor(blocks), indexer.locator(over_slabs)) if over_slabs else ()
    dense_target = is_contiguous(tuple(axis.size for axis in axes[::-1]), tuple(axis.target for axis in axes[::-1]))
    # In a swap the sides change places, and a dense target is no dense source.
    dense_target &= not isinstance(problem.task, Swap)
    task, pack = problem.task, problem.items_per_word if step < 0 else 1
    if isinstance(task, Compare) and task.paired and step and units[0] > 1:
        pack = 2
    # Only the reductions are short enough of instructions to be worth another compilation.
    whole = isinstance(task, Compare | Fingerprint) and problem.large and count % lanes == 0
    return Schedule(
        pattern="rows",
        reason=f"the target's fastest axis is whole aligned vectors, with the source {_DIRECTIONS[row.source]}",
        config=Rows(lanes, vector // pack, step, pack, dense_target, whole, units),
        geometry=(count, indexer.locator(axes), slabs, *indexer.steps(row.tracks)),
        blocks=blocks * _count(over_slabs),
        source=source.packed(pack),
        target=walk.target.packed(pack),
        vectors=(read // pack, vector // pack),
        origins=_divided(walk.origins, units),
    )


def _slabs(axes: Axes, lanes: int) -> tuple[Axes, Axes]:
    """The axes within a slab, which is a long stretch on which no track moves, and those from slab to slab."""
    within = tuple(takewhile(lambda axis: not any(axis.tracks), axes))
    return (within, axes[len(within) :]) if _count(within) >= _BLOCKS_PER_SLAB * lanes else (axes, ())


def _count(axes: Axes) -> int:
    return prod(axis.size for axis in axes)


def _runs_in_vectors(walk: Walk, track: int, vector: int) -> bool:
    side, (step, *outer) = walk.tracks[track], (axis.tracks[track] for axis in walk.axes)
    return step == 1 and side.fits(vector, (side.offset, *outer))


def _divided(numbers: Ints, units: Ints) -> Ints:
    return tuple(number // unit for number, unit in zip(numbers, units, strict=True))
