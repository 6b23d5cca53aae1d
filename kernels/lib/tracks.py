"""Offsets on a walk's tracks.

A step is () where a track stays put. An offset then keeps its smaller shape, and what lies there is loaded only once.
"""

import triton
import triton.language as tl

from tritensor.kernels.lib.indices import scaled


@triton.jit
def step(tracks: tl.tuple, count: tl.tensor, steps: tl.tuple, FIRST: tl.constexpr) -> tl.tuple:
    """Each track `count` steps further. The tracks' steps lie in `steps` from place FIRST on."""
    moved = ()
    for k in tl.static_range(len(tracks)):
        if len(steps[FIRST + k]) == 0:
            moved += (tracks[k],)
        else:
            moved += (tracks[k] + count * steps[FIRST + k][0],)
    return moved


@triton.jit
def follow(tracks: tl.tuple, index: tl.tensor, inside: tl.tensor, axes: tl.tuple) -> tl.tuple:
    """As `locate`, for the tracks. An index that is not `inside` moves none of them."""
    if len(tracks) > 0:
        index = tl.where(inside, index, 0)
        tracks = step(tracks, index, axes[0], 2)
        for k in tl.static_range(1, len(axes)):
            index = scaled(index, axes[k][2], axes[k][3])
            tracks = step(tracks, index, axes[k], 4)
    return tracks
