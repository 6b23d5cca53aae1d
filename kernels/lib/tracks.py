"""Offsets on a walk's tracks.

A step is () where a track stays put. An offset then keeps its smaller shape, and what lies there is loaded only once.
"""

import triton
import triton.language as tl

from tritensor.kernels.lib.indices import scaled


@triton.jit
def step(tracks: tl.tuple, count: tl.tensor, steps: tl.tuple) -> tl.tuple:
    """Each track `count` steps further."""
    moved = ()
    for k in tl.static_range(len(tracks)):
        if len(steps[k]) == 0:
            moved += (tracks[k],)
        else:
            moved += (tracks[k] + count * steps[k][0],)
    return moved


@triton.jit
def follow(tracks: tl.tuple, index: tl.tensor, inside: tl.tensor, axes: tl.tuple) -> tl.tuple:
    """As `locate`, for the tracks. An index that is not `inside` moves none of them."""
    if len(tracks) > 0:
        index = tl.where(inside, index, 0)
        tracks = step(tracks, index, axes.first.steps)
        for k in tl.static_range(len(axes.carries)):
            index = scaled(index, axes.carries[k].magic, axes.carries[k].shift)
            tracks = step(tracks, index, axes.carries[k].adds.steps)
    return tracks
