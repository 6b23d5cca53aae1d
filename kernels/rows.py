"""The pattern of plain copies, crops, flips and permutations that leave the fastest axis in place."""

import triton
import triton.language as tl

from tritensor.kernels.lib.indices import below, divide, locate
from tritensor.kernels.lib.items import advance, load_items, vectors_at
from tritensor.kernels.lib.registers import reverse_vectors, reverse_word
from tritensor.kernels.lib.tracks import follow, step


@triton.jit
def rows(
    block: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    tracks: tl.tuple,
    geometry: tl.tuple,
    CONFIG: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
) -> tl.tuple:
    """Serves a shared fastest axis, forwards, backwards or broadcast, made of whole aligned vectors.

    A block is consecutive vectors in the target's order, one a lane. The geometry counts vectors,
    which proves their alignment to the compiler. A reversed row is read as descending vectors,
    each turned round in its thread's registers.

    With slabs, `count` and `axes` cover one slab. No block leaves its slab, so a thread loads its terms once.
    """
    count, axes, slabs = geometry[:3]
    if len(slabs) > 0:
        slab, block = divide(block, slabs[0])
        starts = locate(slab, slabs[1])
        source = advance(source, starts[0], SOURCE, CONFIG.vector if CONFIG.step else 1)
        target = advance(target, starts[1], TARGET, CONFIG.vector)
        tracks = follow(tracks, slab, True, slabs[1])
    index = block * CONFIG.lanes + tl.arange(0, CONFIG.lanes)
    inside = below(index, count, CONFIG.whole)[:, None]
    read, write = locate(index, axes)
    if CONFIG.step == 0:
        item = load_items(vectors_at(source, read, SOURCE, 1), inside, SOURCE)
        bits = tl.broadcast_to(item, [CONFIG.lanes, CONFIG.vector])
    else:
        bits = load_items(vectors_at(source, read, SOURCE, CONFIG.vector), inside, SOURCE)
    if CONFIG.step < 0:
        bits = reverse_word(reverse_vectors(bits), CONFIG.pack)
    pointers = vectors_at(target, index if CONFIG.dense_target else write, TARGET, CONFIG.vector)

    tracks, spread = follow(tracks, index[:, None], inside, axes), ()
    for k in tl.static_range(len(tracks)):
        place = tl.arange(0, CONFIG.vector)[None, :]
        if CONFIG.track_units[k] > 1:
            spread += (tracks[k] * CONFIG.track_units[k] + place,)
        else:
            spread += step((tracks[k],), place, geometry, 3 + k)
    return ((bits, pointers, inside, spread),)
