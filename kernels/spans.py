"""The pattern of small blocks rearranged within themselves, and of short runs at high rank."""

import triton
import triton.language as tl

from tritensor.kernels.lib.indices import divide, locate
from tritensor.kernels.lib.items import advance, load_items
from tritensor.kernels.lib.tracks import follow


@triton.jit
def spans(
    block: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    tracks: tl.tuple,
    geometry: tl.tuple,
    CONFIG: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
) -> tl.tuple:
    """Serves a target made of contiguous spans that all take their items from the source in one arrangement.

    A block is several spans, so the arrangement is worked out once for all of them. Where a span is
    a stretch of the source too, it is loaded as vectors and rearranged on the chip.
    """
    count, lengths, divisors, first, inner, outer = geometry
    span_vectors, row_vectors = lengths
    span = block * CONFIG.spans + tl.arange(0, CONFIG.spans)
    place = tl.arange(0, CONFIG.room)[None, :]
    # The last span of a row may be cut short.
    done = divide(divide(span, divisors[0])[0], divisors[1])[1] * span_vectors
    vectors = tl.where(span < count, tl.minimum(span_vectors, row_vectors - done), 0)
    inside = place < vectors[:, None] * CONFIG.target_vector

    read, write = locate(span, outer)
    start = advance(source, read, SOURCE, CONFIG.source_vector)[:, None]
    arrangement = first + locate(place.to(count.dtype), inner)[0]
    if CONFIG.source_vector > 1:
        # Places past the span's end are masked, but must still gather from inside the block.
        picks = tl.where(place < span_vectors * CONFIG.target_vector, arrangement, place).to(tl.int32)
        picks += tl.arange(0, CONFIG.spans)[:, None] * CONFIG.room
        # Flat, because Triton would do a 2-D gather with one shuffle for every pair of items.
        stretches = tl.ravel(load_items(start + place, inside, SOURCE))
        bits = tl.reshape(tl.gather(stretches, tl.ravel(picks), 0), picks.shape)
    else:
        bits = load_items(advance(start, arrangement, SOURCE), inside, SOURCE)
    pointers = advance(advance(target, write, TARGET, CONFIG.target_vector)[:, None], place, TARGET)
    tracks = follow(tracks, span[:, None], (span < count)[:, None], outer)
    # Where no span is cut short, every span has the same places.
    used = inside if CONFIG.cut_short else place < span_vectors * CONFIG.target_vector
    return ((bits, pointers, inside, follow(tracks, place.to(count.dtype), used, inner)),)
