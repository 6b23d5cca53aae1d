"""The two sides have different fastest axes, so blocks are transposed on the chip."""

from dataclasses import dataclass
from math import prod
from typing import Any

from tritensor._plan.schedule import LINE_BYTES, Problem, Schedule, ceil_div
from tritensor._plan.walk import VECTOR_BYTES, Axis, Walk, in_units, merged

_TILE_BYTES = 16384


@dataclass(frozen=True)
class Tiles:
    height: int  # items along the target's run
    width: int  # items along the source's run
    source_vector: int
    target_vector: int
    pack: int  # above 1, the items above are 4-byte words of this many smaller ones
    source_stepped: bool  # the run has gaps between its items
    target_stepped: bool
    whole: bool  # no tile crosses an edge


def propose(problem: Problem) -> Schedule | None:
    """Declines where most of each tile would be empty, as when both runs are short."""
    return _propose(problem, least_fill=0.35 if problem.large else 0.1)


def propose_sparse(problem: Problem) -> Schedule | None:
    """For when the alternative is the general pattern."""
    return _propose(problem, least_fill=0.1)


def _propose(problem: Problem, least_fill: float) -> Schedule | None:
    walk, indexer = problem.walk, problem.indexer
    fastest = min((axis for axis in walk.axes if axis.source), key=lambda axis: abs(axis.source), default=None)
    if fastest is None or abs(walk.axes[0].source) <= abs(fastest.source) or not fastest.target:
        return None
    down, across, outer = _runs(walk, fastest)

    # Reading a reversed run from its far end only negates a stride of the target, which is free.
    for place, axis in enumerate(across):
        if axis.source < 0:
            walk, across[place] = walk.moved(axis, axis.size - 1), axis.reversed()
    source, target = walk.source, walk.target

    rows, columns = prod(axis.size for axis in down), prod(axis.size for axis in across)
    stepped = across[0].source != 1, down[0].target != 1
    source_lengths = [columns, *(axis.source for axis in down + outer)]
    target_lengths = [rows, *(axis.target for axis in across + outer)]
    # Every pair of widths is another compilation, so 4 bytes is offered only beside 16.
    for source_bytes, target_bytes in ((16, 16), (16, 4), (4, 16), (16, 1), (1, 16), (1, 1)):
        read = 1 if stepped[0] else max(source_bytes // source.element.size, 1)
        written = 1 if stepped[1] else max(target_bytes // target.element.size, 1)
        if source.fits(read, source_lengths) and target.fits(written, target_lengths):
            break

    # Narrow items would cross shared memory one at a time, so they are transposed as squares of words.
    pack = problem.items_per_word if min(read, written) > 1 and down[0].size % problem.items_per_word == 0 else 1
    aligned = read * source.element.size == VECTOR_BYTES == written * target.element.size
    height, width = _tile_shape(problem, rows, columns, aligned)
    row_tiles, column_tiles = ceil_div(rows, height), ceil_div(columns, width)
    if rows * columns < least_fill * row_tiles * height * column_tiles * width:
        return None
    whole = aligned and problem.large and rows % height == 0 == columns % width

    def locator(axes: list[Axis]) -> tuple[tuple[Any, ...], ...]:
        return indexer.locator(merged(in_units(axes, read, written)))

    return Schedule(
        pattern="tiles",
        reason=f"the source runs along {columns} items and the target along {rows} others",
        config=Tiles(height // pack, width // pack, read // pack, written // pack, pack, *stepped, whole),
        geometry=(
            (rows // written, indexer.divisor(row_tiles), locator(down), down[0].target),
            (columns // read, indexer.divisor(column_tiles), locator(across), across[0].source),
            locator(outer),
        ),
        blocks=row_tiles * column_tiles * prod(axis.size for axis in outer),
        source=source.packed(pack),
        target=target.packed(pack),
        vectors=(read // pack, written // pack),
        origins=walk.origins,
    )


def _runs(walk: Walk, fastest: Axis) -> tuple[list[Axis], list[Axis], list[Axis]]:
    """The axes that run on in the target, those that run on in the source, and the rest."""
    down, across = [walk.axes[0]], [fastest]
    outer = list(walk.axes[1:])
    outer.remove(fastest)
    while True:
        # The shorter run chooses first. One that is whole lines, or several, gains nothing from growing.
        runs = [(down, "target", walk.target), (across, "source", walk.source)]
        lengths = [prod(axis.size for axis in run) * side.element.size for run, _, side in runs]
        for length, (run, name, _) in sorted(zip(lengths, runs, strict=True), key=lambda pair: pair[0]):
            end = abs(getattr(run[-1], name)) * run[-1].size
            following = next((axis for axis in outer if abs(getattr(axis, name)) == end), None)
            if following and length < 4 * LINE_BYTES and length % LINE_BYTES:
                run.append(following)
                outer.remove(following)
                break
        else:
            return down, across, outer


def _tile_shape(problem: Problem, rows: int, columns: int, aligned: bool) -> tuple[int, int]:
    """A line each way, brought to the tile's area along whichever side wastes fewer lanes at the edges."""
    walk = problem.walk
    area = _TILE_BYTES // walk.item_bytes // (1 if problem.large and aligned else 2)
    area = problem.setting.scale(area if aligned else min(area, problem.most_single_items))
    line_down, line_across = LINE_BYTES // walk.target.element.size, LINE_BYTES // walk.source.element.size
    if not problem.large:
        rows = columns = area

    def badness(shape: tuple[int, int]) -> tuple[float, ...]:
        height, width = shape
        shortfall = max(min(line_down, rows) / height, min(line_across, columns) / width, 1)
        padding = ceil_div(rows, height) * height * ceil_div(columns, width) * width / (rows * columns)
        return shortfall, int(padding * 2), -height * width, padding > 1, height + width, width

    areas = (area, area // 2) if problem.large and aligned else (area,)
    shapes = [(2**power, size >> power) for size in areas for power in range(2, size.bit_length() - 2)]
    return min(shapes, key=badness)
