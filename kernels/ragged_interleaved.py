"""The interleaved pattern for images of odd size, whose rows and planes each start at another alignment."""

import triton
import triton.language as tl

from tritensor.kernels.lib.indices import divide, locate, whole_vectors
from tritensor.kernels.lib.items import advance, load_items, vectors_at
from tritensor.kernels.lib.tracks import follow, step
from tritensor.kernels.pixels import at_pixels, load_group, packed_piece


@triton.jit
def ragged_interleaved(
    block: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    tracks: tl.tuple,
    geometry: tl.tuple,
    CONFIG: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
) -> tl.tuple:
    """Serves a planar target, or a packed one with an odd number of channels. The source is loaded by item.

    As in `ragged`, each row is a head of pixels up to a vector boundary in the target, whole groups,
    and a tail. A lane takes one group, and one item of the heads and tails.
    """
    count, per_row, row_facts, outer, planes = geometry[:5]
    steps = geometry[5:]
    leftover, skip, group_start, inverse = row_facts
    PIXELS: tl.constexpr = CONFIG.pixels
    CHANNELS: tl.constexpr = CONFIG.channels
    SOURCE_STEP: tl.constexpr = -CONFIG.pitch if CONFIG.reverse_pixels else CONFIG.pitch
    TARGET_STEP: tl.constexpr = CHANNELS if CONFIG.packed_target else 1
    index = block * CONFIG.lanes + tl.arange(0, CONFIG.lanes)
    inside = (index < count)[:, None]
    row, place = divide(index, per_row)
    read, write = locate(row, outer)
    write += skip
    tracks = follow(tracks, row[:, None], inside, outer)

    starts, writes, firsts = (), (), ()
    for channel in tl.static_range(CHANNELS):
        plane = write if CONFIG.packed_target else write + channel * planes[1]
        pixel = _head(plane, inverse, CONFIG) + place * PIXELS
        start = read + group_start + pixel * SOURCE_STEP
        starts += (advance(source, start if CONFIG.pitch > 1 else start + channel * planes[0], SOURCE),)
        writes += (whole_vectors(plane + pixel * TARGET_STEP, PIXELS),)
        firsts += (pixel[:, None],)
    vectors = load_group(starts, inside, CONFIG, SOURCE)

    pixel, lane_channel = place // CHANNELS, place % CHANNELS
    plane = write + lane_channel * planes[1]
    head = _head(write if CONFIG.packed_target else plane, inverse, CONFIG)
    pixel = tl.where(pixel < head, pixel, pixel + per_row[0] * PIXELS)
    wanted = inside & (place < leftover)[:, None]
    edge = advance(source, read + lane_channel * planes[0] + pixel * SOURCE_STEP, SOURCE)[:, None]
    offsets = at_pixels(tracks, lane_channel[:, None], tl.where(wanted, pixel[:, None], 0), steps)
    pointers = advance(target, plane + pixel * TARGET_STEP, TARGET)[:, None]
    pieces = ((load_items(edge, wanted, SOURCE), pointers, wanted, offsets),)

    if CONFIG.packed_target:
        offsets = step(tracks, firsts[0], steps, len(tracks))
        pieces += (packed_piece(vectors, target, writes[0], inside, offsets, steps, CONFIG, TARGET),)
    else:
        for channel in tl.static_range(CHANNELS):
            offsets = at_pixels(tracks, channel, firsts[channel] + tl.arange(0, PIXELS)[None, :], steps)
            pieces += ((vectors[channel], vectors_at(target, writes[channel], TARGET, PIXELS), inside, offsets),)
    return pieces


@triton.jit
def _head(start: tl.tensor, inverse: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Pixels from a row's start to a vector boundary. `inverse` undoes a packed pixel's size, modulo the vector."""
    return (0 - (start * inverse if CONFIG.packed_target else start)) & (CONFIG.pixels - 1)
