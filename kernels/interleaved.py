"""The pattern of HWC to CHW and back, pixel shuffles, and BGR to RGB."""

import triton
import triton.language as tl

from tritensor.kernels.lib.indices import locate
from tritensor.kernels.lib.items import advance, vectors_at
from tritensor.kernels.lib.tracks import follow
from tritensor.kernels.pixels import at_pixels, load_group, packed_piece


@triton.jit
def interleaved(
    block: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    tracks: tl.tuple,
    geometry: tl.tuple,
    CONFIG: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
) -> tl.tuple:
    """Serves pixels of a few channels. A side is packed (channels adjacent) or planar (pixels adjacent).

    A block is consecutive groups of pixels, one a lane. Rows are whole groups, aligned in the target.
    """
    count, axes, planes = geometry[:3]
    CHANNELS: tl.constexpr = CONFIG.channels
    index = block * CONFIG.lanes + tl.arange(0, CONFIG.lanes)
    inside = (index < count)[:, None]
    read, write = locate(index, axes)
    tracks = follow(tracks, index[:, None], inside, axes)

    starts = ()
    for channel in tl.static_range(CHANNELS):
        start = read if CONFIG.pitch > 1 else read + channel * planes[0]
        starts += (advance(source, start, SOURCE, CONFIG.source_vector),)
    vectors = load_group(starts, inside, CONFIG, SOURCE)

    pieces = ()
    if CONFIG.packed_target:
        pieces += (packed_piece(vectors, target, write, inside, tracks, geometry[3:], CONFIG, TARGET),)
    else:
        for channel in tl.static_range(CHANNELS):
            pointers = vectors_at(target, write + channel * planes[1], TARGET, CONFIG.pixels)
            offsets = at_pixels(tracks, channel, tl.arange(0, CONFIG.pixels)[None, :], geometry[3:])
            pieces += ((vectors[channel], pointers, inside, offsets),)
    return pieces
