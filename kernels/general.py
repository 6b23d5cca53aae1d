"""The fallback pattern."""

import triton
import triton.language as tl

from tritensor.kernels.lib.indices import locate
from tritensor.kernels.lib.items import advance, load_items
from tritensor.kernels.lib.tracks import follow


@triton.jit
def general(
    block: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    tracks: tl.tuple,
    geometry: tl.tuple,
    CONFIG: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
) -> tl.tuple:
    """Serves any strides and assumes nothing. A block is consecutive items in the target's order, one a lane."""
    count, axes = geometry
    index = block * CONFIG.lanes + tl.arange(0, CONFIG.lanes)
    inside = index < count
    read, write = locate(index, axes)
    bits = load_items(advance(source, read, SOURCE), inside, SOURCE)
    return ((bits, advance(target, write, TARGET), inside, follow(tracks, index, inside, axes)),)
