"""`flip_` on the host."""

import numpy as np

from tritensor._numpy.blocks import Array, Block, blocks_of
from tritensor._numpy.restriding import forwards, restride
from tritensor._numpy.threads import run_pieces
from tritensor._plan.walk import Walk


def swap(walk: Walk, first: Array, second: Array) -> None:
    """The two sides change places. The second ascends, and the first is its mirror image."""
    turn = forwards(first)

    def swap_block(block: Block) -> None:
        # The two may interleave in memory, and NumPy would then copy one aside anyway.
        sides = first[block], second[block]
        to_first, to_second = np.empty((2, *sides[0].shape), first.dtype)
        restride(to_first, sides[1][turn])
        restride(to_second, sides[0])
        restride(sides[0][turn], to_first)
        restride(sides[1], to_second)

    run_pieces(swap_block, blocks_of(first, 2 * walk.item_bytes))
