"""The pattern of transposes and of changes between contiguous and channels-last."""

import triton
import triton.language as tl

from tritensor.kernels.lib.indices import below, divide, locate
from tritensor.kernels.lib.items import advance, load_items
from tritensor.kernels.lib.registers import interleave, transpose_words
from tritensor.kernels.lib.tracks import follow


@triton.jit
def tiles(
    block: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    tracks: tl.tuple,
    geometry: tl.tuple,
    CONFIG: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
) -> tl.tuple:
    """Serves two sides whose fastest axes differ. Each side's run may be several axes, and ascends.

    A block is one tile: the source is contiguous across it and the target down it. Triton sees
    both, and transposes through shared memory between the load and the op's access. Each side's
    lengths and strides count its vectors, which proves their alignment.
    """
    down, across, outer = geometry
    height, row_tiles, row_axes, target_step = down
    width, column_tiles, column_axes, source_step = across
    rest, tile_row = divide(block, row_tiles)
    rest, tile_column = divide(rest, column_tiles)
    source_base, target_base = locate(rest, outer)

    # With PACK above 1, both sides are 4-byte words of PACK items: a source word lies across, a target word down.
    PACK: tl.constexpr = CONFIG.pack
    row = tile_row * CONFIG.height + tl.arange(0, CONFIG.height)
    column = tile_column * CONFIG.width + tl.arange(0, CONFIG.width)
    rows_inside = below(row, height * CONFIG.target_vector, CONFIG.whole)[:, None]
    inside = rows_inside & below(column, width * CONFIG.source_vector, CONFIG.whole)[None, :]
    across_source = advance(source, column * source_step if CONFIG.source_stepped else column, SOURCE)[None, :]
    loaded = ()
    first_row_start = source_base + locate(row * PACK, row_axes)[0]
    for k in tl.static_range(PACK):
        row_start = first_row_start + k * row_axes[0][0]
        pointers = advance(across_source, row_start[:, None], SOURCE, CONFIG.source_vector)
        if CONFIG.source_stepped and SOURCE.size < 16:
            # With no contiguity to go by, Triton might lay a warp along either axis. Flat, it has no choice.
            loaded += (tl.reshape(load_items(tl.ravel(pointers), tl.ravel(inside), SOURCE), pointers.shape),)
        else:
            loaded += (load_items(pointers, inside, SOURCE),)
    bits = loaded[0] if PACK == 1 else interleave(transpose_words(loaded))

    column = tile_column * (CONFIG.width * PACK) + tl.arange(0, CONFIG.width * PACK)
    columns_inside = below(column, width * (CONFIG.source_vector * PACK), CONFIG.whole)[None, :]
    inside = rows_inside & columns_inside
    tracks = follow(follow(tracks, rest, True, outer), row[:, None] * PACK, rows_inside, row_axes)
    tracks = follow(tracks, column[None, :], columns_inside, column_axes)
    down_target = advance(target, row * target_step if CONFIG.target_stepped else row, TARGET)[:, None]
    column_start = target_base + locate(column, column_axes)[1]
    pointers = advance(down_target, column_start[None, :], TARGET, CONFIG.target_vector)
    if CONFIG.target_stepped and SOURCE.size < 16:
        flat = ()
        for k in tl.static_range(len(tracks)):
            flat += (_downwards(tl.broadcast_to(tracks[k], bits.shape)),)
        bits, pointers, inside, tracks = _downwards(bits), _downwards(pointers), _downwards(inside), flat
    return ((bits, pointers, inside, tracks),)


@triton.jit
def _downwards(tile: tl.tensor) -> tl.tensor:
    return tl.ravel(tl.trans(tile))
