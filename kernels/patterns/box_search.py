"""Which box suits a walk best, for the pattern in `boxes.py`. That file defines the words used here."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from tritensor._plan.walk import Axis, Walk
from tritensor.kernels.costs import (
    LINE_BYTES,
    SECTOR_BYTES,
    Runs,
    gather_wavefronts,
    source_offset,
    source_runs,
    strain,
)
from tritensor.kernels.schedule import ceil_div, power_of_two

# A gain in strain that is not worth the search.
_NO_BETTER = 0.03


class Used(NamedTuple):
    """Triton's tensors are powers of two. The compiler drops the code for whatever lies beyond these sizes."""

    stage: int
    sheet: int
    repeats: int


@dataclass(frozen=True)
class Capacity:
    """What a compiled kernel has room for."""

    stage: int  # items
    source_vector: int
    target_vector: int  # items in a word
    repeats: int
    edge_rows: int  # the most rows that a box may have if they are not whole words, or else 0
    twisted: bool  # threads may take their word's items in different orders
    words: bool  # the task takes whole words
    used: Used

    @property
    def sheet(self) -> int:
        return self.stage // self.target_vector // self.repeats

    @property
    def edge_slots(self) -> int:
        return power_of_two(2 * self.target_vector - 2)


def best_box(walk: Walk, config: Capacity, to_beat: float, trim: bool) -> "Box | None":
    """The box with the least strain, if that is less than `to_beat`."""
    best = None
    # Each estimate takes longer than the one before, and can only be higher.
    for sketch in sorted(_sketches(walk, config, trim), key=lambda box: box.least_strain):
        if sketch.least_strain >= to_beat - _NO_BETTER:
            break
        for box in _shrunk(sketch):
            if box.strain < to_beat - _NO_BETTER and (tuned := box.tuned()).strain < to_beat:
                best, to_beat = tuned, tuned.strain
    return best


class _Staging(NamedTuple):
    sizes: dict[int, int]  # with room for the whole of the last repeat, and for the end of the last word
    pitches: dict[int, int]  # each axis's stride on the stage
    gaps: list[tuple[int, int]]  # the pitch and the source stride of each axis that starts one
    run: int  # items before the first gap
    length: int


@dataclass
class Box:
    """Axes are named by their places in the walk."""

    walk: Walk
    config: Capacity
    sizes: dict[int, int]  # from the source's fastest axis to its slowest
    run: list[int]  # the axes of a target row, of which only the last may be cut
    rows: list[int]  # the others, likewise
    repeated: int  # the last of `run` or of `rows`
    trim: bool  # the kernel will be compiled for no more than this box needs
    stride: int = 0  # steps of that axis in one repeat
    # These three are against bank conflicts.
    spread: bool = False  # the target's fastest axis starts a gap on the stage, even if the source has none there
    padding: int = 1  # vectors added to the shortest pitch
    twist: int = 0
    conflicts: float = 1  # wavefronts for each gather of a warp

    def count(self, places: Iterable[int]) -> int:
        return prod(self.sizes[place] for place in places)

    def boxes_along(self, place: int) -> int:
        return ceil_div(self.walk.axes[place].size, self.sizes.get(place, 1))

    @property
    def blocks(self) -> int:
        return prod(map(self.boxes_along, range(len(self.walk.axes))))

    @cached_property
    def staging(self) -> _Staging:
        sizes, last, vector = dict(self.sizes), self.run[-1], self.config.source_vector
        sizes[self.repeated] = _rounded_up(sizes[self.repeated], self.stride)
        if self.has_edges and (self.boxes_along(last) > 1 or self.repeated == last):
            sizes[last] += ceil_div(self.config.target_vector - 1, self.count(self.run[:-1]))
        pitches, gaps, length, run = {}, list[tuple[int, int]](), 1, 1
        following = 0, 0  # the source stride and the pitch of an axis that would carry on from the last one
        for place, size in sizes.items():
            pitch = stride = abs(self.walk.axes[place].source)
            if gaps and stride == following[0]:
                pitch = following[1]
            elif gaps or stride > length + 2 * vector + length // 8 or (self.spread and place == 0):
                # No vector may hold items of two runs.
                least = max(length + vector - 1 + (0 if gaps else self.padding * vector), 2)
                pitch = least + (stride - least) % vector
                gaps.append((pitch, stride))
            pitches[place], following = pitch, (stride * size, pitch * size)
            length += (size - 1) * pitch
            run = run if gaps else length
        return _Staging(sizes, pitches, gaps, run, length + vector - 1)

    def on_stage(self, places: Iterable[int]) -> list[Axis]:
        """These axes as the box has them, with their strides on the stage in place of those in the source."""
        axes, pitches = self.walk.axes, self.staging.pitches
        return [Axis(self.sizes[k], -pitches[k] if axes[k].source < 0 else pitches[k], *axes[k][2:]) for k in places]

    def starts(self, inner: Container[int]) -> list[Axis]:
        """The axes along which stretches start, in all boxes, if each stretch takes a box's share of `inner`."""
        return [
            axis.stepped(self.sizes[k], 1) if k in inner else axis
            for k, axis in enumerate(self.walk.axes)
            if k not in inner or axis.size > self.sizes[k]
        ]

    @cached_property
    def written(self) -> Runs:
        return Runs.of(self.walk.target, self.count(self.run), (axis.target for axis in self.starts(self.run)))

    @property
    def has_edges(self) -> bool:
        vector, total = self.config.target_vector, prod(self.walk.axes[k].size for k in self.run)
        return bool(self.written.alignment % (vector * self.walk.target.element.size) or total % vector)

    @property
    def sheet(self) -> tuple[int, int, int]:
        """Its words in a row, its rows, and the items or rows that a repeat moves on by."""
        vector, run = self.config.target_vector, self.count(self.run)
        if self.repeated == self.run[-1]:
            length = self.count(self.run[:-1]) * self.stride
            return length // vector, self.count(self.rows), length
        length = self.count(self.rows[:-1]) * self.stride
        return ceil_div(run, vector) if self.boxes_along(self.run[-1]) > 1 else run // vector, length, length

    @property
    def used(self) -> Used:
        config, (words, rows, _) = self.config, self.sheet
        if not self.trim:
            return config.used
        return Used(
            _rounded_up(self.staging.length, config.stage // 8),
            _rounded_up(words * rows, max(config.sheet // 8, 128)),
            ceil_div(self.sizes[self.repeated], self.stride),
        )

    def instructions(self, used: Used) -> float:
        """Of all a block's threads, but for those that the gaps take. The figures are fitted to the code for sm_90."""
        config, vector, locating = self.config, self.config.target_vector, 3 * (len(self.run) + len(self.rows))
        per_item = 2 if config.words else 2.5 + (vector == 4) + bool(self.twist) * vector // 2
        terms = 5 * any(self.walk.axes[self.repeated].tracks) + 2 * bool(self.walk.tracks)
        return (
            128 * (90 + 4 * used.repeats)
            + (config.stage + 5 * used.stage) / config.source_vector
            + used.sheet * (12 + vector * 2 * len(self.run) + locating)
            + used.sheet * used.repeats * (4 + vector * (per_item + terms))
            + config.edge_rows * config.edge_slots * (22 + locating)
        )

    @property
    def least_strain(self) -> float:
        """A quick bound, which still holds once the box has shrunk."""
        used, items = self.config.used, min(self.count(self.sizes), self.config.stage)
        if self.trim:
            repeats = ceil_div(self.sizes[self.repeated], self.stride)
            used = Used(items, items // self.config.target_vector // repeats, repeats)
        return strain(self.walk, self.instructions(used) / items, 0, 1)

    @cached_property
    def strain(self) -> float:
        walk, config, staging, (words, sheet_rows, _) = self.walk, self.config, self.staging, self.sheet
        vector, size, items = config.target_vector, walk.source.element.size, walk.items / self.blocks
        used = self.used
        instructions = self.instructions(used) + used.stage // config.source_vector * 3 * len(staging.gaps)

        inner = [k for k, pitch in staging.pitches.items() if not staging.gaps or pitch < staging.gaps[0][0]]
        read = Runs.of(walk.source, staging.run, (axis.source for axis in self.starts(inner)))
        runs = prod(size for k, size in staging.sizes.items() if k not in inner)
        rows, word_bytes = self.count(self.rows), vector * walk.target.element.size
        repeats = ceil_div(self.sizes[self.repeated], self.stride)
        # A warp's store ends wherever its 32 words do, which may be in the middle of a row.
        written, pieces = self.written, rows
        if self.repeated == self.run[-1]:
            written, pieces = Runs(written.length / repeats, gcd(written.alignment, words * word_bytes)), rows * repeats
        splits, split_alignment = (words - gcd(words, 32)) / 32, gcd(words, 32) * word_bytes
        edges = 2 * rows * (1 - 1 / vector) * self.has_edges / self.boxes_along(self.run[-1])
        wavefronts = (
            runs * read.touched(LINE_BYTES, read.length / (32 * config.source_vector * size), 4)
            + config.stage * size / 128
            + used.sheet * used.repeats * vector / 32
            + ceil_div(words * sheet_rows, 32) * used.repeats * vector * (self.conflicts - 1)
            + pieces * written.touched(LINE_BYTES, splits, split_alignment)
            + edges * (1 + vector / 2)
        )
        sent = pieces * written.touched(SECTOR_BYTES, splits, split_alignment) + edges
        fetched, _ = source_runs(walk, {walk.axes[k]: size for k, size in self.sizes.items()})
        # Where a gap on the stage is one in the source too, the padding is loaded with the run before it.
        padding = (staging.gaps[0][0] - staging.run) * size if staging.gaps and fetched.length <= read.length else 0
        fetched_sectors = fetched._replace(length=fetched.length + padding).touched(SECTOR_BYTES)
        waste = SECTOR_BYTES * max(sent / (rows * self.written.length), fetched_sectors / (fetched.length + padding))
        return strain(walk, instructions / items, wavefronts / items, waste)

    def tuned(self) -> "Box":
        """With the padding, and then the twist, that suit the banks best."""
        vector, best = self.config.target_vector, self._counted()
        for padding in (0, 2) if self.staging.gaps else ():
            if (padded := replace(self, padding=padding)).staging.length <= self.config.stage:
                best = min(best, padded._counted(), key=lambda box: box.strain)
        for twist in sorted({vector // 2, vector - 1}) if self.config.twisted and best.conflicts > 1.5 else ():
            best = min(best, replace(best, twist=twist)._counted(), key=lambda box: box.strain)
        return best

    def _counted(self) -> "Box":
        (words, rows, _), axes = self.sheet, (tuple(self.on_stage(places)) for places in (self.run, self.rows))
        size, vector = self.walk.source.element.size, self.config.target_vector
        return replace(self, conflicts=_conflicts(*axes, words, rows, vector, self.twist, size))


@lru_cache(256)
def _conflicts(
    run: tuple[Axis, ...], across: tuple[Axis, ...], words: int, rows: int, vector: int, twist: int, item_bytes: int
) -> float:
    """The wavefronts of a gather, on average over four warps, each at another item of its words."""

    def pick(index: int, nth: int) -> int:
        row, word = divmod(index, words)
        item = (nth + (index * vector >> 5 & twist)) % vector
        return source_offset(word * vector + item, run) + source_offset(row, across)

    def wavefronts(nth: int) -> int:
        first = words * rows * nth // 128 * 32
        return gather_wavefronts(
            (pick(index, nth) for index in range(first, min(first + 32, words * rows))), item_bytes
        )

    return sum(map(wavefronts, range(4))) / 4


def _rounded_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def _sketches(walk: Walk, config: Capacity, trim: bool) -> Iterator[Box]:
    """A box takes the target's fastest axes as its run, and the source's fastest others as its rows."""
    axes = walk.axes
    by_source = sorted(range(len(axes)), key=lambda place: abs(axes[place].source))
    # Threads that are a multiple of 32 bytes apart on the stage share a few banks.
    step_bytes = abs(axes[0].source) * walk.source.element.size * config.target_vector
    spreads = (False, True) if abs(axes[0].source) >= 8 and step_bytes % 32 == 0 else (False,)
    for length in range(1, len(axes) + 1):
        run, others = list(range(length)), [k for k in by_source if k >= length]
        if axes[run[-1]].target != prod(axis.size for axis in axes[: length - 1]):
            return
        for rows in (others[:count] for count in range(len(others) + 1)):
            if prod(axes[k].size for k in run[:-1] + rows[:-1]) * 2 ** (1 + bool(rows)) > config.stage:
                break
            sizes = {k: axes[k].size for k in by_source if k in run + rows}
            if not config.edge_rows and gcd(*(axis.target for axis in axes[length:])) % config.target_vector:
                break
            for repeated, spread in product((*rows[-1:], run[-1]), spreads):
                yield from _sized(Box(walk, config, sizes, run, rows, repeated, trim, spread=spread))


def _sized(box: Box) -> Iterator[Box]:
    """The largest boxes of this kind that fit the sheet, from long thin ones to short wide ones."""
    config, axes, repeated = box.config, box.walk.axes, box.repeated
    other = next((k for k in (box.run[-1], *box.rows[-1:]) if k != repeated), None)
    # Every repeat must start at the same place within a word.
    multiple = config.target_vector // gcd(config.target_vector, axes[repeated].target)
    most = config.sheet * config.target_vector // box.count(box.run[:-1] + box.rows[:-1]) // multiple
    enough = ceil_div(axes[repeated].size, config.repeats * multiple)
    counts = (most,) if other is None else (1, 2, 3, 4, 6, 8, 16, 32, 64, most // axes[other].size)
    for count in sorted({min(count, enough) for count in counts if 0 < count <= most}):
        sizes = {repeated: min(count * multiple * config.repeats, axes[repeated].size)}
        if other is not None:
            sizes[other] = min(most // count, axes[other].size)
        yield replace(box, stride=count * multiple, sizes=box.sizes | sizes)


def _shrunk(sketch: Box) -> Iterator[Box]:
    """The sketch cut evenly. If the stage is too small for it, or its edges too many, one axis or the other gives."""
    config, ends = sketch.config, (sketch.run[-1], *sketch.rows[-1:])
    for place in ends:
        most = {k: sketch.sizes[k] for k in ends}
        for attempt in range(3):
            box = replace(sketch, sizes=sketch.sizes | {k: _even_share(sketch, k, size) for k, size in most.items()})
            if min(box.sizes.values()) < 1:
                break
            rows, excess = box.count(box.rows), box.staging.length / config.stage
            if place in box.rows and config.edge_rows:
                excess = max(excess, rows / config.edge_rows)
            if excess <= 1:
                if box.sheet[0] and (rows <= config.edge_rows or not box.has_edges):
                    yield box
                    if attempt == 0:
                        return
                break
            most[place] = int(box.sizes[place] / excess)


def _even_share(box: Box, place: int, most: int) -> int:
    """A size of at most `most` that cuts an axis into boxes of about one size, at aligned addresses if that is free."""
    walk, axis = box.walk, box.walk.axes[place]
    if most >= axis.size:
        return axis.size
    in_run = place == box.run[-1]
    stride = axis.target * walk.target.element.size if in_run else axis.source * walk.source.element.size
    least = 4 // gcd(4, stride) if in_run and not box.config.edge_rows else 1
    if most < least:
        return 0
    count = ceil_div(axis.size, most // least * least)
    sizes = (ceil_div(axis.size, count * unit) * unit for unit in (32 // gcd(32, stride), 8 // gcd(8, stride), least))
    return next(size for size in sizes if size <= most)
