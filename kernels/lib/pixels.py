"""Loading and regrouping a lane's group of pixels, for the two interleaved patterns."""

from typing import Any

import triton
import triton.language as tl

from tritensor.kernels.lib.items import advance, load_items, within
from tritensor.kernels.lib.registers import columns_of, interleave
from tritensor.kernels.lib.tracks import step


@triton.jit
def load_group(
    starts: tl.tuple, inside: tl.tensor, fence: tl.tuple, CONFIG: tl.constexpr, SOURCE: tl.constexpr
) -> tl.tuple:
    """The group's target vectors, one for each channel, given the pointers that each channel is loaded from.

    Every item gets a register of its own, so reversing pixels or channels costs nothing.
    """
    PIXELS: tl.constexpr = CONFIG.pixels
    CHANNELS: tl.constexpr = CONFIG.channels
    VECTOR: tl.constexpr = CONFIG.source_vector
    items = ()
    for k in tl.static_range(0, CHANNELS * PIXELS, VECTOR):
        if CONFIG.pitch > 1:
            pointers = starts[_channel_at(k, CONFIG)] + (k // CHANNELS * CONFIG.pitch + k % CHANNELS)
        else:
            pointers = starts[k // PIXELS] + k % PIXELS
        readable = within(fence, pointers[:, None], inside)
        items += columns_of(load_items(pointers[:, None] + tl.arange(0, VECTOR)[None, :], readable, SOURCE))

    vectors = ()
    for vector in tl.static_range(CHANNELS):
        picked = ()
        for place in tl.static_range(PIXELS):
            picked += (items[_position(vector, place, CONFIG)],)
        vectors += (interleave(picked),)
    return vectors


@triton.jit
def packed_piece(
    vectors: tl.tuple,
    target: tl.tensor,
    write: tl.tensor,
    inside: tl.tensor,
    tracks: tl.tuple,
    planes: tl.tuple,
    CONFIG: tl.constexpr,
    TARGET: tl.constexpr,
) -> tl.tuple:
    """A lane's vectors lie end to end in a packed target. Given as one row, Triton deals them to adjacent threads."""
    PADDED: tl.constexpr = CONFIG.padded_items
    for _ in tl.static_range(PADDED // CONFIG.pixels - CONFIG.channels):
        vectors += (tl.zeros_like(vectors[0]),)
    stacked = tl.reshape(interleave(vectors), [CONFIG.lanes, CONFIG.pixels, PADDED // CONFIG.pixels])
    bits = tl.reshape(tl.permute(stacked, [0, 2, 1]), [CONFIG.lanes, PADDED])
    place = tl.arange(0, PADDED)[None, :]
    pointers = advance(target, write, TARGET, CONFIG.pixels)[:, None] + place
    offsets = at_pixels(tracks, place % CONFIG.channels, place // CONFIG.channels % CONFIG.pixels, planes)
    return bits, pointers, inside & (place < CONFIG.channels * CONFIG.pixels), offsets


@triton.jit
def at_pixels(tracks: tl.tuple, channel: tl.tensor, pixel: tl.tensor, planes: tl.tuple) -> tl.tuple:
    return step(step(tracks, channel, planes.channel_steps), pixel, planes.pixel_steps)


@triton.constexpr_function
def _channel_at(item: int, config: Any) -> int:
    """The channel of an item of a packed source, counted by address."""
    return int((-1 - item if config.reverse_channels else item) % config.channels)


@triton.constexpr_function
def _position(vector: int, place: int, config: Any) -> int:
    """Which of a group's loaded items goes to a place in one of its target vectors."""
    pixel, channel = place, vector
    if config.packed_target:
        pixel, channel = divmod(vector * config.pixels + place, config.channels)
    if config.reverse_pixels:
        pixel = config.pixels - 1 - pixel
    if config.reverse_channels:
        channel = config.channels - 1 - channel
    return int(pixel * config.channels + channel if config.pitch > 1 else channel * config.pixels + pixel)
