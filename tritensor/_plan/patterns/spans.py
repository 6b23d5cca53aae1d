"""The target's fastest axes are short, so the source offsets within a span of it repeat from span to span."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd, pow, prod
from typing import NamedTuple

from tritensor._layout.formats import is_dense
from tritensor._plan.schedule import LINE_BYTES, Problem, Schedule, ceil_div
from tritensor._plan.walk import Walk, in_units, merged


@dataclass(frozen=True)
class Spans:
    spans: int  # in one block
    room: int  # items set aside for one span
    source_vector: int  # above 1 where a span is a stretch of the source too, and is rearranged on the chip
    target_vector: int
    cut_short: bool  # a track runs along a row whose last span is not whole


class _Cut(NamedTuple):
    """A span is the whole of the walk's first `axes` axes, which hold `unit` items, `repeats` times along the next."""

    axes: int
    unit: int
    repeats: int
    room: int
    vector: int
    fill: float  # the share of lanes that have an item


def propose_dense(problem: Problem) -> Schedule | None:
    """Only where each span is an aligned stretch of the source as well."""
    cuts = _cuts(problem.walk, (1024, 2048, 4096) if problem.large else (1024,), (problem.vector,))
    # A larger block fills a tile well, and tiles cost less.
    small = (cut for cut in cuts if cut.unit <= 1024 and cut.vector > 1 and cut.fill > 0.5)
    dense = [cut for cut in small if _is_stretch(problem.walk, cut)]
    return _schedule(problem, max(dense, key=lambda cut: (round(cut.fill * 4), -cut.room)), True) if dense else None


def propose(problem: Problem) -> Schedule | None:
    walk, widest = problem.walk, problem.vector
    rooms, vectors = ((512, 256, 128), {widest, min(widest, 4), 1}) if problem.large else ((512,), {widest, 1})

    def merit(cut: _Cut) -> float:
        # Where a span reads short stretches, the block's other spans must use the rest of each sector.
        sectors = min(_source_run(walk, cut) * (_block_items(walk) // cut.room) / LINE_BYTES, 1)
        # Vector stores count for much. Beyond that, wider ones and a longer span only break ties.
        return cut.fill * sectors * (1.5 if cut.vector > 1 else 1) * pow(cut.room * cut.vector, 0.1)

    best = max(_cuts(walk, rooms, sorted(vectors)), key=merit, default=None)
    return _schedule(problem, best, False) if best and (best.fill > 0.25 or not problem.large) else None


def _cuts(walk: Walk, rooms: tuple[int, ...], vectors: Sequence[int]) -> Iterator[_Cut]:
    unit = 1
    for axes, split in enumerate(walk.axes):
        if split.target != unit:
            return
        lengths = (unit * split.size, *(axis.target for axis in walk.axes[axes + 1 :]))
        for vector in vectors if axes else ():
            multiple = vector // gcd(unit, vector)
            for room in rooms:
                repeats = room // unit // multiple * multiple
                if repeats and walk.target.fits(vector, lengths):
                    fill = unit * split.size / (ceil_div(split.size, repeats) * room)
                    yield _Cut(axes, unit, repeats, room, vector, fill)
        unit *= split.size


def _schedule(problem: Problem, cut: _Cut, stretch: bool) -> Schedule:
    walk, indexer = problem.walk, problem.indexer
    whole, (split, *outer) = walk.axes[: cut.axes], walk.axes[cut.axes :]
    read, lowest = cut.vector if stretch else 1, _lowest(walk, cut)
    across = split.stepped(cut.repeats, ceil_div(split.size, cut.repeats))
    # Spans that are neighbours in the source go to one block. The kernel finds `across` among them to mask its end.
    order = sorted([across, *outer], key=lambda axis: abs(axis.source))
    faster = prod(axis.size for axis in order[: order.index(across)])
    count = prod(axis.size for axis in order)
    if stretch:
        items = _block_items(walk) * (2 if problem.large else 1)
    else:
        # A thread holds the addresses of every span that it works on, and more than 16 would spill.
        items = min(_block_items(walk), problem.most_single_items, 16 * cut.vector * cut.room * 32 // indexer.bits)
    spans = problem.setting.scale(items // cut.room)
    return Schedule(
        pattern="spans",
        reason=f"the target repeats one arrangement every {cut.unit} items" + (", within its source" * stretch),
        config=Spans(spans, cut.room, read, cut.vector, any(split.tracks) and split.size % cut.repeats > 0),
        geometry=(
            count,
            (across.target // cut.vector, cut.unit * split.size // cut.vector),
            (indexer.divisor(faster), indexer.divisor(across.size)),
            -lowest,
            indexer.locator([*whole, split]),
            indexer.locator(merged(in_units(order, read, cut.vector))),
        ),
        blocks=ceil_div(count, spans),
        source=walk.source.moved(lowest),
        target=walk.target,
        vectors=(read, cut.vector),
        origins=walk.origins,
    )


def _block_items(walk: Walk) -> int:
    return min(4096, 8192 // walk.item_bytes)


def _lowest(walk: Walk, cut: _Cut) -> int:
    return sum(min(axis.source, 0) * (axis.size - 1) for axis in walk.axes[: cut.axes])


def _is_stretch(walk: Walk, cut: _Cut) -> bool:
    sizes, strides, *_ = zip(*walk.axes[: cut.axes], strict=True)
    split, *outer = walk.axes[cut.axes :]
    return (
        split.source == cut.unit
        and is_dense(sizes, strides)
        and walk.source.moved(_lowest(walk, cut)).fits(cut.vector, (axis.source for axis in outer))
    )


def _source_run(walk: Walk, cut: _Cut) -> int:
    """Bytes in the longest contiguous stretch of the source that one span reads."""
    split, run = walk.axes[cut.axes], 1
    spanned = [*walk.axes[: cut.axes], split._replace(size=min(split.size, cut.repeats))]
    for axis in sorted(spanned, key=lambda axis: abs(axis.source)):
        if abs(axis.source) == run:
            run *= axis.size
    return run * walk.source.element.size
