"""`flip_` on the host."""

from tritensor._numpy.blocks import Array, Block, block_shape, blocks
from tritensor._numpy.threads import run_pieces
from tritensor._plan.walk import Walk


def swap(walk: Walk, first: Array, second: Array) -> None:
    """The two sides change places."""

    def swap_block(block: Block) -> None:
        first[block], second[block] = second[block].copy(), first[block].copy()

    run_pieces(swap_block, blocks(first.shape, block_shape(walk.axes, walk.item_bytes)))
