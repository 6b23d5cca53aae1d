"""Copying only some of the samples, on the host."""

from math import prod

import numpy as np

from tritensor._numpy.blocks import Array, blocks, distinct
from tritensor._numpy.copying import Move

# Smaller samples are taken several at a time.
_LEAST_ITEMS = 2**15


def move_wanted(move: Move, mask: Array, wanted: bool, target: Array, *inputs: Array) -> None:
    extents = [1 if stride else size for size, stride in zip(mask.shape, mask.strides, strict=True)]
    for dim in reversed(range(mask.ndim)):
        extents[dim] = min(extents[dim] * max(_LEAST_ITEMS // prod(extents), 1), mask.shape[dim])
    for block in blocks(mask.shape, extents):
        chosen = (distinct(mask[block]).view(np.uint8) != 0) == wanted
        if chosen.all():
            move(target[block], *(array[block] for array in inputs))
        elif chosen.any():
            everything = np.empty(target[block].shape, target.dtype)
            move(everything, *(array[block] for array in inputs))
            np.copyto(target[block], everything, where=chosen)
