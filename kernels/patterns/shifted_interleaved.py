"""The interleaved pattern for images of odd size, whose rows and planes each start at another alignment."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd
from typing import ClassVar, NamedTuple

import triton
import triton.language as tl

from tritensor.kernels.lib.indices import Divisor, Locator, divide, locate, whole_vectors
from tritensor.kernels.lib.items import advance, load_items, vectors_at, within
from tritensor.kernels.lib.pixels import at_pixels, load_group, packed_piece
from tritensor.kernels.lib.tracks import follow, step
from tritensor.kernels.patterns.interleaved import Interleaved, Planes, find_image
from tritensor.kernels.schedule import Problem, Schedule, ceil_div


class Geometry(NamedTuple):
    groups: int
    per_row: Divisor  # groups in each row
    leftover: int  # items in each row's head and tail together
    target_skip: int  # items from the target pointer to the first row
    group_start: int  # source items from a group's first item to the one that it is loaded from
    inverse: int  # of the target's pixel pitch, modulo the pixels in a group
    rows: Locator
    planes: Planes


@triton.jit
def shifted_interleaved(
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
    """Serves a planar target, or a packed one with an odd number of channels. The source is loaded by item.

    As in `shifted`, each row is a head of pixels up to a vector boundary in the target, whole groups,
    and a tail. A lane takes one group, and one item of the heads and tails.
    """
    per_row, inverse, outer, planes = geometry.per_row, geometry.inverse, geometry.rows, geometry.planes
    PIXELS: tl.constexpr = CONFIG.pixels
    CHANNELS: tl.constexpr = CONFIG.channels
    SOURCE_STEP: tl.constexpr = -CONFIG.pitch if CONFIG.reverse_pixels else CONFIG.pitch
    TARGET_STEP: tl.constexpr = CHANNELS if CONFIG.packed_target else 1
    index = block * CONFIG.lanes + tl.arange(0, CONFIG.lanes)
    inside = (index < geometry.groups)[:, None]
    row, place = divide(index, per_row)
    read, write = locate(row, outer)
    write += geometry.target_skip
    tracks = follow(tracks, row[:, None], inside, outer)

    starts, writes, firsts = (), (), ()
    for channel in tl.static_range(CHANNELS):
        plane = write if CONFIG.packed_target else write + channel * planes.target
        pixel = _head(plane, inverse, CONFIG) + place * PIXELS
        start = read + geometry.group_start + pixel * SOURCE_STEP
        starts += (advance(source, start if CONFIG.pitch > 1 else start + channel * planes.source, SOURCE),)
        writes += (whole_vectors(plane + pixel * TARGET_STEP, PIXELS),)
        firsts += (pixel[:, None],)
    vectors = load_group(starts, inside, fence, CONFIG, SOURCE)

    pixel, lane_channel = place // CHANNELS, place % CHANNELS
    plane = write + lane_channel * planes.target
    head = _head(write if CONFIG.packed_target else plane, inverse, CONFIG)
    pixel = tl.where(pixel < head, pixel, pixel + per_row.size * PIXELS)
    wanted = inside & (place < geometry.leftover)[:, None]
    edge = advance(source, read + lane_channel * planes.source + pixel * SOURCE_STEP, SOURCE)[:, None]
    offsets = at_pixels(tracks, lane_channel[:, None], tl.where(wanted, pixel[:, None], 0), planes)
    pointers = advance(target, plane + pixel * TARGET_STEP, TARGET)[:, None]
    pieces = ((load_items(edge, within(fence, edge, wanted), SOURCE), pointers, wanted, offsets),)

    if CONFIG.packed_target:
        offsets = step(tracks, firsts[0], planes.pixel_steps)
        pieces += (packed_piece(vectors, target, writes[0], inside, offsets, planes, CONFIG, TARGET),)
    else:
        for channel in tl.static_range(CHANNELS):
            offsets = at_pixels(tracks, channel, firsts[channel] + tl.arange(0, PIXELS)[None, :], planes)
            pieces += ((vectors[channel], vectors_at(target, writes[channel], TARGET, PIXELS), inside, offsets),)
    return pieces


@triton.jit
def _head(start: tl.tensor, inverse: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Pixels from a row's start to a vector boundary. `inverse` undoes a packed pixel's size, modulo the vector."""
    return (0 - (start * inverse if CONFIG.packed_target else start)) & (CONFIG.pixels - 1)


@dataclass(frozen=True)
class ShiftedInterleaved(Interleaved):
    kernel: ClassVar = shifted_interleaved

    def fit(self, problem: Problem) -> Schedule | None:
        if not (image := self.image_of(problem)):
            return None
        walk, indexer, (pixel, channel, outer), pixels = problem.walk, problem.indexer, image, self.pixels
        groups = (pixel.size - (pixels - 1)) // pixels
        leftover = (pixel.size - groups * pixels) * channel.size
        # Skipping whole pixels reaches every alignment only if the target's pixel pitch is odd.
        if leftover > groups or gcd(pixel.target, pixels) > 1:
            return None
        count, skip = groups * walk.items // (pixel.size * channel.size), walk.target.phase // walk.target.element.size
        row = indexer.divisor(groups), leftover, skip, image.group_start(pixels), pow(pixel.target, -1, pixels)
        return problem.schedule(
            self,
            f"{image}, in rows of {pixel.size} that do not keep to vector boundaries",
            Geometry(count, *row, indexer.locator(outer), image.planes(problem)),
            ceil_div(count, self.lanes),
            target=walk.target.moved(-skip),
            vectors=(1, pixels),
        )


def configs(problem: Problem) -> Iterator[Interleaved]:
    if image := find_image(problem):
        yield image.config(problem, min(image.longest_group(problem), 8), 1, ShiftedInterleaved)
