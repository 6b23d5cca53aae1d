"""The pattern of fingerprints whose row-major order is not the order in memory, as in a transposed array.

The hash takes 16-byte groups in row-major order, and a group's key costs the same for one item as for all of them.
So each thread gathers whole groups. Nothing is stored, so nothing needs to pass through shared memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import ClassVar, NamedTuple

import triton
import triton.language as tl

from tritensor._plan.walk import VECTOR_BYTES, Axis, Walk, in_units, merged
from tritensor.kernels.lib.indices import Locator, follow, locate
from tritensor.kernels.lib.items import advance
from tritensor.kernels.lib.registers import joined, transpose_words
from tritensor.kernels.schedule import Pattern, Problem, Schedule, ceil_div, power_of_two

# A column of up to this many items, such as a 3 x 3 filter, is one lane's strip. Each length is a compilation.
_SHORT_COLUMN = 9
# By item size, the lengths of unaligned strips, in groups. Longer ones would take over 128 registers.
_STRIP_GROUPS = {1: (2, 3), 2: (4, 7), 4: (4, 7)}
_SECTOR_BYTES = 32
# That a thread has in flight, at least.
_LOADS = 16


class Geometry(NamedTuple):
    strips: int
    axes: Locator  # of the strips. Its target offset counts the items above a strip in its column.
    height: int  # of a column
    step: int  # source items from one item of a column to the next
    spacing: int  # of the positions of the columns that share a word


@triton.jit
def columns(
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
    """A column is a run of items that are neighbours in row-major order. A lane loads one strip of a column.

    Lanes follow the source's addresses, so a warp reads a row of neighbouring columns with each load. Each piece is
    a 16-byte item, and its track is that group's position. The sums are linear, so zeros may fill a group up.
    """
    index = block * CONFIG.lanes + tl.arange(0, CONFIG.lanes)
    inside = index < geometry.strips
    read, above = locate(index, geometry.axes)
    position = follow(tracks, index, inside, geometry.axes)[0] + tl.zeros_like(index)
    left = tl.where(inside, geometry.height - above, 0)
    # With a step of its own, a lane finds each address by one multiply-add, and needs no mask to stay in bounds.
    top, step = advance(source, tl.where(inside, read, 0), SOURCE), tl.where(inside, geometry.step, 0)

    GROUPS: tl.constexpr = CONFIG.groups
    PACK: tl.constexpr = CONFIG.pack
    ITEM_BYTES: tl.constexpr = SOURCE.size // PACK
    zero, squares = tl.zeros(index.shape, tl.uint32), ()
    for first in tl.static_range(0, 16 * GROUPS // ITEM_BYTES, 4 // ITEM_BYTES):
        rows = ()
        for k in tl.static_range(first, first + 4 // ITEM_BYTES):
            if k >= CONFIG.items:
                rows += (zero,)
            elif CONFIG.whole:
                rows += (tl.load(advance(top, step, SOURCE, k)).to(tl.uint32),)
            else:
                rows += (tl.load(advance(top, step, SOURCE, k), k < left, other=0).to(tl.uint32),)
        squares += (transpose_words(rows) if PACK > 1 else (joined(rows),),)

    pieces = ()
    for column in tl.static_range(PACK):
        start, words = position + column * geometry.spacing, ()
        for k in tl.static_range(len(squares)):
            words += (tl.where(inside, squares[k][column], 0) if CONFIG.whole else squares[k][column],)
        if not CONFIG.aligned:
            words = _pushed_up(words, zero, (start & 15).to(tl.uint32), ITEM_BYTES)
        for k in tl.static_range(0, 4 * GROUPS, 4):
            group = tl.join(_pair(words[k], words[k + 1]), _pair(words[k + 2], words[k + 3]))
            pieces += ((group, top, inside, (start + 4 * k,)),)
    return pieces


@triton.jit
def _pushed_up(words: tl.tuple, zero: tl.tensor, distance: tl.tensor, ITEM_BYTES: tl.constexpr) -> tl.tuple:
    """The words as one long little-endian number, shifted left by up to 15 bytes. Registers cannot be indexed."""
    bits = 8 * (distance & 3)
    for stage in tl.static_range(ITEM_BYTES // 4, 3):
        below, moved = (zero, zero) + words, ()
        for k in tl.static_range(len(words)):
            if stage == 0:
                # LLVM knows this form as one funnel shift.
                moved += (tl.where(bits == 0, words[k], words[k] << bits | below[k + 1] >> (32 - bits)),)
            else:
                moved += (tl.where(distance & 4 * stage != 0, below[k + 2 - stage], words[k]),)
        words = moved
    return words


@triton.jit
def _pair(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return low.to(tl.uint64) | high.to(tl.uint64) << 32


@dataclass(frozen=True)
class Columns(Pattern):
    kernel: ClassVar = columns

    lanes: int
    items: int  # in a strip
    groups: int  # that a strip can touch
    pack: int  # above 1, a lane has this many neighbouring columns, and loads each row of them as a 4-byte word
    aligned: bool  # every strip starts a group
    whole: bool  # no strip is cut short

    def fit(self, problem: Problem) -> Schedule | None:
        if not (found := _columns_of(problem.walk)):
            return None
        (walk, column, others), pack = found, self.pack
        if (self.whole and column.size % self.items) or (self.aligned and not found.aligned) or not found.packs(pack):
            return None
        if pack > 1:
            others = [others[0].stepped(pack, others[0].size // pack), *others[1:]]
        down = column.stepped(self.items, ceil_div(column.size, self.items))._replace(target=self.items)
        axes = sorted([down, *(axis._replace(target=0) for axis in others)], key=lambda axis: abs(axis.source))
        strips, spacing = prod(axis.size for axis in axes), found.others[0].tracks[0] if pack > 1 else 0
        locator = problem.indexer.locator(merged(in_units(axes, pack, 1)))
        return problem.schedule(
            self,
            f"each thread gathers {self.items} of the {column.size} items that follow on in row-major order",
            Geometry(strips, locator, column.size, column.source // pack, spacing),
            ceil_div(strips, self.lanes),
            source=walk.source.packed(pack),
        )._replace(origins=walk.origins)


class _Found(NamedTuple):
    walk: Walk
    column: Axis  # its position ascends
    others: list[Axis]

    @property
    def aligned(self) -> bool:
        return all(bytes_ % VECTOR_BYTES == 0 for bytes_ in (*self.walk.origins, *(a.tracks[0] for a in self.others)))

    def packs(self, items: int) -> bool:
        """Whether this many neighbouring columns are an aligned word in every row."""
        if items == 1 or not self.others:
            return items == 1
        across, *outer = self.others
        lengths = across.size, self.column.source, *(axis.source for axis in outer)
        return across.source == 1 and self.walk.source.fits(items, lengths)


def _columns_of(walk: Walk) -> _Found | None:
    column = next((axis for axis in walk.axes if abs(axis.tracks[0]) == walk.item_bytes), None)
    if column is None:
        return None
    others = [axis for axis in walk.axes if axis is not column]
    if column.tracks[0] < 0:
        return _Found(walk.moved(column, column.size - 1), column.reversed(), others)
    return _Found(walk, column, others)


def configs(problem: Problem) -> Iterator[Columns]:
    size, element = problem.walk.item_bytes, problem.walk.source.element
    if not (problem.large and size <= 4 and element is element.plain and (found := _columns_of(problem.walk))):
        return
    items, column, pack = VECTOR_BYTES // size, found.column, 4 // size if found.packs(4 // size) else 1
    if column.size <= _SHORT_COLUMN:
        items = column.size
    elif not found.aligned and abs(column.source) * size >= _SECTOR_BYTES:
        # An unaligned strip touches one more group, which a long one can afford. Where a column's own items share
        # sectors, though, long strips would spread a warp's loads over too many cache lines.
        lengths = [groups * items for groups in _STRIP_GROUPS[size]]
        items = min(lengths, key=lambda length: ceil_div(column.size, length) * (length + items))
    groups = ceil_div(items * size + (0 if found.aligned else VECTOR_BYTES - size), VECTOR_BYTES)
    whole = column.size == items or (found.aligned and column.size % items == 0)
    lanes = max(problem.setting.scale(128 * max(_LOADS // power_of_two(items), 1)), problem.setting.threads)
    yield Columns(lanes, items, groups, pack, found.aligned, whole)
