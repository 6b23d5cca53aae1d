"""The pattern of small blocks rearranged within themselves, and of short runs at high rank.

The target's fastest axes are short, so the source offsets within a span of it repeat from span to span.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd, pow, prod
from typing import ClassVar, NamedTuple

import triton
import triton.language as tl

from tritensor._layout.formats import is_dense
from tritensor._plan.tasks import Copy
from tritensor._plan.walk import Walk, in_units, merged
from tritensor.kernels.lib.indices import Divisor, Locator, divide, locate
from tritensor.kernels.lib.items import advance, load_items, within
from tritensor.kernels.lib.tracks import follow
from tritensor.kernels.schedule import LINE_BYTES, Pattern, Problem, Schedule, ceil_div


class Geometry(NamedTuple):
    spans: int
    span_vectors: int
    row_vectors: int  # in the stretch of the target that is cut into spans
    faster: Divisor  # spans from one place in a row to the next
    per_row: Divisor
    first: int  # source items from a span's lowest item to its first
    inner: Locator  # of the items in a span
    outer: Locator  # of the spans


@triton.jit
def spans(
    block: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    tracks: tl.tuple,
    geometry: tl.tuple,
    CONFIG: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    fence: tl.tuple,
) -> tl.tuple:
    """Serves a target made of contiguous spans that all take their items from the source in one arrangement.

    A block is several spans, so the arrangement is worked out once for all of them. Where a span is
    a stretch of the source too, it is loaded as vectors and rearranged on the chip.
    """
    count, span_vectors, inner, outer = geometry.spans, geometry.span_vectors, geometry.inner, geometry.outer
    span = block * CONFIG.spans + tl.arange(0, CONFIG.spans)
    place = tl.arange(0, CONFIG.room)[None, :]
    # The last span of a row may be cut short.
    done = divide(divide(span, geometry.faster)[0], geometry.per_row)[1] * span_vectors
    vectors = tl.where(span < count, tl.minimum(span_vectors, geometry.row_vectors - done), 0)
    inside = place < vectors[:, None] * CONFIG.target_vector

    read, write = locate(span, outer)
    start = advance(source, read, SOURCE, CONFIG.source_vector)[:, None]
    arrangement = geometry.first + locate(place.to(count.dtype), inner)[0]
    if CONFIG.source_vector > 1:
        # Places past the span's end are masked, but must still gather from inside the block.
        picks = tl.where(place < span_vectors * CONFIG.target_vector, arrangement, place).to(tl.int32)
        picks += tl.arange(0, CONFIG.spans)[:, None] * CONFIG.room
        # Flat, because Triton would do a 2-D gather with one shuffle for every pair of items.
        readable = within(fence, start + place // CONFIG.source_vector * CONFIG.source_vector, inside)
        stretches = tl.ravel(load_items(start + place, readable, SOURCE))
        bits = tl.reshape(tl.gather(stretches, tl.ravel(picks), 0), picks.shape)
    else:
        items = advance(start, arrangement, SOURCE)
        bits = load_items(items, within(fence, items, inside), SOURCE)
    pointers = advance(advance(target, write, TARGET, CONFIG.target_vector)[:, None], place, TARGET)
    tracks = follow(tracks, span[:, None], (span < count)[:, None], outer)
    # Where no span is cut short, every span has the same places.
    used = inside if CONFIG.cut_short else place < span_vectors * CONFIG.target_vector
    return ((bits, pointers, inside, follow(tracks, place.to(count.dtype), used, inner)),)


@dataclass(frozen=True)
class Spans(Pattern):
    kernel: ClassVar = spans
    lanes: ClassVar = 1

    spans: int  # in one block
    room: int  # items set aside for one span
    source_vector: int  # above 1 where a span is a stretch of the source too, and is rearranged on the chip
    target_vector: int
    cut_short: bool  # a track runs along a row whose last span is not whole

    def fit(self, problem: Problem) -> Schedule | None:
        walk, stretch = problem.walk, self.source_vector > 1
        cuts = [
            cut for cut in _cuts(walk, (self.room,), (self.target_vector,)) if not stretch or _is_stretch(walk, cut)
        ]
        cut = max(cuts, key=lambda cut: _merit(walk, cut), default=None)
        return _schedule(problem, self, cut) if cut and self.cut_short >= _is_cut_short(walk, cut) else None


class _Cut(NamedTuple):
    """A span is the whole of the walk's first `axes` axes, which hold `unit` items, `repeats` times along the next."""

    axes: int
    unit: int
    repeats: int
    room: int
    vector: int
    fill: float  # the share of lanes that have an item


def dense_configs(problem: Problem) -> Iterator[Spans]:
    """Only where each span is an aligned stretch of the source as well."""
    cuts = _cuts(problem.walk, (1024, 2048, 4096) if problem.large else (1024,), (problem.vector,))
    # A larger block fills a tile well, and tiles cost less.
    small = (cut for cut in cuts if cut.unit <= 1024 and cut.vector > 1 and cut.fill > 0.5)
    dense = [cut for cut in small if _is_stretch(problem.walk, cut)]
    if dense:
        yield _config(problem, max(dense, key=lambda cut: (round(cut.fill * 4), -cut.room)), True)


def configs(problem: Problem) -> Iterator[Spans]:
    walk, widest = problem.walk, problem.vector
    rooms, vectors = ((512, 256, 128), {widest, min(widest, 4), 1}) if problem.large else ((512,), {widest, 1})
    best = max(_cuts(walk, rooms, sorted(vectors)), key=lambda cut: _merit(walk, cut), default=None)
    if best and (best.fill > 0.25 or not problem.large):
        yield _config(problem, best, False)


def _merit(walk: Walk, cut: _Cut) -> float:
    # Where a span reads short stretches, the block's other spans must use the rest of each sector.
    sectors = min(_source_run(walk, cut) * (_block_items(walk) // cut.room) / LINE_BYTES, 1)
    # Vector stores count for much. Beyond that, wider ones and a longer span only break ties.
    return cut.fill * sectors * (1.5 if cut.vector > 1 else 1) * pow(cut.room * cut.vector, 0.1)


def _config(problem: Problem, cut: _Cut, stretch: bool) -> Spans:
    walk, indexer = problem.walk, problem.indexer
    if stretch:
        items = _block_items(walk) * (2 if problem.large else 1)
    else:
        # A thread holds the addresses of every span that it works on, and more than 16 would spill.
        items = min(_block_items(walk), problem.most_single_items, 16 * cut.vector * cut.room * 32 // indexer.bits)
    doublings = -2 if isinstance(problem.task, Copy) and walk.tracks else problem.block_doublings
    spans = problem.doubled(doublings).setting.scale(items // cut.room)
    return Spans(spans, cut.room, cut.vector if stretch else 1, cut.vector, _is_cut_short(walk, cut))


def _is_cut_short(walk: Walk, cut: _Cut) -> bool:
    return any(walk.axes[cut.axes].tracks) and walk.axes[cut.axes].size % cut.repeats > 0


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


def _schedule(problem: Problem, config: Spans, cut: _Cut) -> Schedule:
    walk, indexer = problem.walk, problem.indexer
    whole, (split, *outer) = walk.axes[: cut.axes], walk.axes[cut.axes :]
    read, lowest = config.source_vector, _lowest(walk, cut)
    across = split.stepped(cut.repeats, ceil_div(split.size, cut.repeats))
    # Spans that are neighbours in the source go to one block. The kernel finds `across` among them to mask its end.
    order = sorted([across, *outer], key=lambda axis: abs(axis.source))
    faster = prod(axis.size for axis in order[: order.index(across)])
    count = prod(axis.size for axis in order)
    return problem.schedule(
        config,
        f"the target repeats one arrangement every {cut.unit} items" + (", within its source" * (read > 1)),
        Geometry(
            count,
            across.target // cut.vector,
            cut.unit * split.size // cut.vector,
            indexer.divisor(faster),
            indexer.divisor(across.size),
            -lowest,
            indexer.locator([*whole, split]),
            indexer.locator(merged(in_units(order, read, cut.vector))),
        ),
        ceil_div(count, config.spans),
        source=walk.source.moved(lowest),
        vectors=(read, cut.vector),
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
