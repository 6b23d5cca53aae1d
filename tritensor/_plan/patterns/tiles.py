"""The two sides have different fastest axes, so blocks are transposed on the chip."""

from dataclasses import dataclass
from math import prod

from tritensor._plan.elements import WORDS
from tritensor._plan.indices import Indexer
from tritensor._plan.schedule import MULTIPROCESSORS, Schedule, ceil_div, power_of_two
from tritensor._plan.walk import VECTOR_BYTES, Axis, Side, Walk, in_units, merged

# A run this long fills a cache line.
_LINE_BYTES = 128
_TILE_BYTES = 16384


@dataclass(frozen=True)
class Tiles:
    height: int  # items along the target's run
    width: int  # items along the source's run
    source_vector: int
    target_vector: int
    pack: int  # source items that are joined into one target item
    stepped: bool  # a run has gaps between its items
    whole: bool  # no tile crosses an edge


def propose(walk: Walk, indexer: Indexer, words: bool) -> Schedule | None:
    fastest = min((axis for axis in walk.axes if axis.source), key=lambda axis: abs(axis.source), default=None)
    if fastest is None or abs(walk.axes[0].source) <= abs(fastest.source) or not fastest.target:
        return None
    source, target = walk.source, walk.target
    down, across, outer = _runs(walk, fastest)

    # Reading a reversed run from its far end only negates a stride of the target, which is free.
    for place, axis in enumerate(across):
        if axis.source < 0:
            source, target = source.moved((axis.size - 1) * axis.source), target.moved((axis.size - 1) * axis.target)
            across[place] = axis.reversed()

    rows, columns = prod(axis.size for axis in down), prod(axis.size for axis in across)
    steps = (across[0].source, down[0].target)
    stepped = steps != (1, 1)
    source_vector = 1 if stepped else _vector(source, columns, [axis.source for axis in down + outer])
    target_vector = 1 if stepped else _vector(target, rows, [axis.target for axis in across + outer])
    height, width = _tile_shape(walk, rows, columns, vectorised=min(source_vector, target_vector) > 1)
    row_tiles, column_tiles = ceil_div(rows, height), ceil_div(columns, width)
    # Bytes would cross shared memory one at a time, so four rows are joined into words first.
    pack = 4 // walk.item_bytes if words and walk.item_bytes < 4 and min(source_vector, target_vector) > 1 else 1

    def locator(axes: list[Axis]) -> tuple[tuple[int, ...], ...]:
        return indexer.locator(in_units(axes, source_vector, target_vector))

    return Schedule(
        pattern="tiles",
        reason=f"the source runs along {columns} items and the target along {rows} others",
        config=Tiles(
            height // pack,
            width // pack,
            source_vector // pack,
            target_vector // pack,
            pack,
            stepped,
            rows % height == 0 == columns % width,
        ),
        geometry=(
            (rows // target_vector, indexer.divisor(row_tiles), locator(down), steps[1]),
            (columns // source_vector, indexer.divisor(column_tiles), locator(across), steps[0]),
            locator(list(merged(outer)) if outer else []),
        ),
        blocks=row_tiles * column_tiles * prod(axis.size for axis in outer),
        source=source._replace(element=WORDS[4]) if pack > 1 else source,
        target=target._replace(element=WORDS[4]) if pack > 1 else target,
        vectors=(source_vector // pack, target_vector // pack),
    )


def _runs(walk: Walk, fastest: Axis) -> tuple[list[Axis], list[Axis], list[Axis]]:
    """The axes that run on in the target, those that run on in the source, and the rest."""
    down, across = [walk.axes[0]], [fastest]
    outer = list(walk.axes[1:])
    outer.remove(fastest)
    while True:
        # The shorter run chooses first, and a run of a few lines gains nothing from growing.
        runs = [(down, "target", walk.target), (across, "source", walk.source)]
        lengths = [prod(axis.size for axis in run) * side.element.size for run, _, side in runs]
        for length, (run, name, _) in sorted(zip(lengths, runs, strict=True), key=lambda pair: pair[0]):
            end = abs(getattr(run[-1], name)) * run[-1].size
            following = next((axis for axis in outer if abs(getattr(axis, name)) == end), None)
            if following and length < 4 * _LINE_BYTES and length % _LINE_BYTES:
                run.append(following)
                outer.remove(following)
                break
        else:
            return down, across, outer


def _vector(side: Side, length: int, strides: list[int]) -> int:
    vector = VECTOR_BYTES // side.element.size
    aligned = side.aligned_to(vector) and all(number % vector == 0 for number in (length, *strides))
    return vector if aligned else 1


def _tile_shape(walk: Walk, rows: int, columns: int, vectorised: bool) -> tuple[int, int]:
    height, width = _LINE_BYTES // walk.target.element.size, _LINE_BYTES // walk.source.element.size
    area = _TILE_BYTES // walk.item_bytes
    if not vectorised:
        area = min(area, 2048)
    elif walk.items < 2 * MULTIPROCESSORS * area:
        area //= 2 if height * width >= area else 4
    short_rows, short_columns = power_of_two(rows), power_of_two(columns)
    while height * width < area:
        height, width = (height * 2, width) if height <= width else (height, width * 2)
    while height * width > area:
        height, width = (height // 2, width) if height > width else (height, width // 2)
    if short_rows < height and rows <= columns:
        return short_rows, area // short_rows
    if short_columns < width:
        return area // short_columns, short_columns
    return height, width
