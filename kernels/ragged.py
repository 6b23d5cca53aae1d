"""The pattern of crops and flips whose rows have odd lengths or unaligned starts."""

import triton
import triton.language as tl

from tritensor.kernels.lib.indices import divide, locate, whole_vectors
from tritensor.kernels.lib.items import advance, load_items, vectors_at
from tritensor.kernels.lib.registers import interleave, reverse_word, unpack_words
from tritensor.kernels.lib.tracks import follow, step


@triton.jit
def ragged(
    block: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    tracks: tl.tuple,
    geometry: tl.tuple,
    CONFIG: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
) -> tl.tuple:
    """Serves a shared fastest axis, forwards, backwards or broadcast, at any alignment.

    Both pointers are rounded down to 16 bytes. Each row is a head, aligned target vectors, and a
    tail. A block is consecutive vectors, one a lane. The head and tail items are dealt out among
    the same row's lanes, so no lane idles on them and a short row's sectors stay in one program.
    """
    count, per_row, leftover, skips, outer = geometry[:5]
    VECTOR: tl.constexpr = CONFIG.vector
    index = block * CONFIG.lanes + tl.arange(0, CONFIG.lanes)
    inside = index < count
    row, place = divide(index, per_row)
    read, write = locate(row, outer)
    tracks = follow(tracks, row[:, None], inside[:, None], outer)
    read += skips[0]
    write += skips[1]
    head = CONFIG.margin + ((0 - write - CONFIG.margin) & (VECTOR - 1))

    column = head + place * VECTOR
    if CONFIG.step == 0:
        item = load_items(advance(source, read, SOURCE)[:, None], inside[:, None], SOURCE)
        bits = tl.broadcast_to(item, [CONFIG.lanes, VECTOR])
    else:
        lowest = read + column if CONFIG.step > 0 else read - column - (VECTOR - 1)
        bits = _load_unaligned(source, lowest, inside, CONFIG, SOURCE)
    # The body's pointer takes the type of what was loaded, which may be words of several items.
    body = target.to(tl.pointer_type(bits.dtype)) if CONFIG.words else target
    pointers = vectors_at(body, whole_vectors(write + column, VECTOR), TARGET, bits.shape[1])
    # Every row has this many columns, so a masked lane's are on the tracks too.
    columns = column[:, None] + tl.arange(0, VECTOR)[None, :]
    pieces = ((bits, pointers, inside[:, None], step(tracks, columns, geometry, 5)),)

    EDGES: tl.constexpr = CONFIG.edges
    for k in tl.static_range(EDGES):
        edge = place + k * per_row[0]
        wanted = (inside & (edge < leftover))[:, None]
        column = tl.where(edge < head, edge, edge + per_row[0] * VECTOR)
        item = load_items(advance(source, read + column * CONFIG.step, SOURCE)[:, None], wanted, SOURCE)
        offsets = step(tracks, tl.where(wanted, column[:, None], 0), geometry, 5)
        pieces += ((item, advance(target, write + column, TARGET)[:, None], wanted, offsets),)
    return pieces


@triton.jit
def _load_unaligned(
    source: tl.tensor, lowest: tl.tensor, inside: tl.tensor, CONFIG: tl.constexpr, SOURCE: tl.constexpr
) -> tl.tensor:
    """One vector a lane in the target's order, from aligned 4-byte words shifted across their edges."""
    PER_WORD: tl.constexpr = 4 // SOURCE.size
    WORDS: tl.constexpr = CONFIG.vector // PER_WORD
    first = (source.to(tl.pointer_type(tl.uint32)) + whole_vectors(lowest, PER_WORD))[:, None]
    shift = ((lowest & (PER_WORD - 1)) * (8 * SOURCE.size)).to(tl.uint64)[:, None]
    loaded = ()
    for k in tl.static_range(WORDS + 1 if PER_WORD > 1 else WORDS):
        loaded += (tl.load(first + k, inside[:, None], other=0),)

    words = ()
    for k in tl.static_range(WORDS):
        word = loaded[k]
        if PER_WORD > 1:
            word = ((loaded[k + 1].to(tl.uint64) << 32 | word.to(tl.uint64)) >> shift).to(tl.uint32)
        words = words + (word,) if CONFIG.step > 0 else (reverse_word(word, PER_WORD),) + words
    return interleave(words) if CONFIG.words else unpack_words(interleave(words), SOURCE)
