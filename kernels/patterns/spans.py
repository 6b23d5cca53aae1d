"""The pattern of small blocks rearranged within themselves, such as 7 x 7 transposes.

A span is an aligned stretch of the target, and every span takes its items from the source in the same arrangement.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import ClassVar, NamedTuple

import triton
import triton.language as tl

from tritensor._layout.formats import is_dense
from tritensor._plan.formulas import gcd
from tritensor._plan.tasks import Copy
from tritensor._plan.walk import Axis, Walk, in_units, merged, source_bounds
from tritensor.kernels.costs import LINE_BYTES, gather_wavefronts, source_offsets, strain
from tritensor.kernels.lib.indices import Divisor, Locator, divide, follow, locate
from tritensor.kernels.lib.items import advance, load_items, within
from tritensor.kernels.schedule import Pattern, Problem, Schedule, ceil_div


class Geometry(NamedTuple):
    spans: int
    span_vectors: int
    row_vectors: int  # in the stretch of the target that is cut into spans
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
    """A block is several spans, so the arrangement is worked out once for all of them.

    Where a span is a stretch of the source too, it is loaded as vectors and gathered through shared memory.
    """
    count, span_vectors, inner, outer = geometry.spans, geometry.span_vectors, geometry.inner, geometry.outer
    span = block * CONFIG.spans + tl.arange(0, CONFIG.spans)
    place = tl.arange(0, CONFIG.room)[None, :]
    # The last span of a row may be cut short.
    done = divide(span, geometry.per_row)[1] * span_vectors
    vectors = tl.where(span < count, tl.minimum(span_vectors, geometry.row_vectors - done), 0)
    inside = place < vectors[:, None] * CONFIG.vector

    read, write = locate(span, outer)
    start = advance(source, read, SOURCE, CONFIG.vector if CONFIG.staged else 1)[:, None]
    arrangement = geometry.first + locate(place.to(count.dtype), inner)[0]
    if CONFIG.staged:
        # Places past the span's end are masked, but must still gather from inside the block.
        picks = tl.where(place < span_vectors * CONFIG.vector, arrangement, place).to(tl.int32)
        picks += tl.arange(0, CONFIG.spans)[:, None] * CONFIG.room
        # As integers, because Triton does not see through a pointer that a vector's items share one mask.
        starts = start.to(tl.int64) + place // CONFIG.vector * (CONFIG.vector * SOURCE.size)
        stretches = load_items(start + place, within(fence, starts, inside), SOURCE)
        # Flat, because Triton would do a 2-D gather with one shuffle for every pair of items.
        bits = tl.reshape(tl.gather(tl.ravel(stretches), tl.ravel(picks), 0), picks.shape)
    else:
        items = advance(start, arrangement, SOURCE)
        bits = load_items(items, within(fence, items, inside), SOURCE)
    pointers = advance(advance(target, write, TARGET, CONFIG.vector)[:, None], place, TARGET)
    tracks = follow(tracks, span[:, None], (span < count)[:, None], outer)
    # Where no span is cut short, every span has the same places.
    used = inside if CONFIG.cut_short else place < span_vectors * CONFIG.vector
    return ((bits, pointers, inside, follow(tracks, place.to(count.dtype), used, inner)),)


@dataclass(frozen=True)
class Spans(Pattern):
    kernel: ClassVar = spans
    lanes: ClassVar = 1

    spans: int  # in one block
    room: int  # items set aside for one span
    vector: int
    staged: bool
    cut_short: bool  # a track runs along a row whose last span is not whole

    def fit(self, problem: Problem) -> Schedule | None:
        walk, indexer, vector = problem.walk, problem.indexer, self.vector
        cut = max(_cuts(walk, self.room, vector, self.staged), key=lambda cut: cut.fill, default=None)
        if not cut or (cut.is_short and not self.cut_short):
            return None
        read = vector if self.staged else 1
        across = cut.split.stepped(cut.repeats, ceil_div(cut.split.size, cut.repeats))
        count, inner = across.size * prod(axis.size for axis in cut.outer), [*cut.whole, cut.split]
        size, arrangement = walk.source.element.size, source_offsets([lane * vector for lane in range(32)], inner)
        wavefronts = (gather_wavefronts(arrangement, size) / 32 + (2 * size + walk.pair_bytes) / LINE_BYTES) / cut.fill
        return problem.schedule(
            self,
            f"the target repeats one arrangement every {cut.split.target} items" + ", within its source" * self.staged,
            Geometry(
                count,
                across.target // vector,
                cut.split.target * cut.split.size // vector,
                indexer.divisor(across.size),
                -cut.lowest,
                indexer.locator(inner),
                indexer.locator(merged(in_units([across, *cut.outer], read, vector))),
            ),
            ceil_div(count, self.spans),
            strain(walk, (5 + 1.5 * len(inner)) / cut.fill, wavefronts, 1),
            source=walk.source.moved(cut.lowest),
            vectors=(read, vector),
        )


class _Cut(NamedTuple):
    """A span is all of some of the walk's fastest axes, `repeats` times along the next."""

    whole: tuple[Axis, ...]
    split: Axis
    outer: tuple[Axis, ...]
    repeats: int
    room: int

    @property
    def fill(self) -> float:
        return self.split.target * self.split.size / (ceil_div(self.split.size, self.repeats) * self.room)

    @property
    def lowest(self) -> int:
        return source_bounds(self.whole)[0]

    @property
    def is_short(self) -> bool:
        return any(self.split.tracks) and self.split.size % self.repeats > 0


def configs(problem: Problem) -> Iterator[Spans]:
    walk, rooms = problem.walk, (1024, 2048, 4096) if problem.large else (1024,)
    cuts = [cut for room in rooms for cut in _cuts(walk, room, problem.vector, True) if cut.fill > 0.5]
    if cuts and problem.vector > 1:
        cut = max(cuts, key=lambda cut: (round(cut.fill * 4), -cut.room))
        yield _config(problem, cut, True)


def unstaged_configs(problem: Problem) -> Iterator[Spans]:
    """Loads by item scatter, which only a call that is too small for `boxes` can afford."""
    cuts = _cuts(problem.walk, 512, problem.vector, False)
    if not problem.large and (cut := max(cuts, key=lambda cut: cut.fill, default=None)):
        yield _config(problem, cut, False)


def _config(problem: Problem, cut: _Cut, staged: bool) -> Spans:
    walk = problem.walk
    items = min(4096, 8192 // walk.item_bytes, 8192 if staged else problem.most_single_items) * (1 + problem.large)
    doublings = -2 if isinstance(problem.task, Copy) and walk.tracks else problem.block_doublings
    count = problem.doubled(doublings).setting.scale(items // cut.room)
    return Spans(count, cut.room, problem.vector, staged, cut.is_short)


def _cuts(walk: Walk, room: int, vector: int, staged: bool) -> Iterator[_Cut]:
    unit = 1
    for place, split in enumerate(walk.axes):
        # A larger unit fills a tile well, and tiles cost less.
        if split.target != unit or unit > 1024:
            return
        multiple = vector // gcd(unit, vector)
        cut = _Cut(walk.axes[:place], split, walk.axes[place + 1 :], room // unit // multiple * multiple, room)
        aligned = walk.target.fits(vector, (unit * split.size, *(axis.target for axis in cut.outer)))
        if cut.whole and cut.repeats and aligned and (not staged or _is_stretch(walk, cut, vector)):
            yield cut
        unit *= split.size


def _is_stretch(walk: Walk, cut: _Cut, vector: int) -> bool:
    return (
        cut.split.source == cut.split.target
        and is_dense(tuple(axis.size for axis in cut.whole), tuple(axis.source for axis in cut.whole))
        and walk.source.moved(cut.lowest).fits(vector, (axis.source for axis in cut.outer))
    )
