"""A fingerprint's two sums, on the host. docs/fingerprint.md fixes every number here for good."""

import numpy as np

from tritensor._numpy.blocks import Array, Block, block_shape, blocks, positions
from tritensor._numpy.casts import resolve
from tritensor._numpy.threads import run_pieces
from tritensor._plan.tasks import Fingerprint
from tritensor._plan.walk import Walk

_GROUP_BYTES = 16
_LANE_KEYS = np.array([0x6A09E667F3BCC909, 0xBB67AE8584CAA73B, 0x3C6EF372FE94F82B, 0xA54FF53A5F1D36F1], np.uint64)


def add_sums(walk: Walk, task: Fingerprint, values: Array, totals: Array) -> None:
    """Copies each block out in row-major order, as rows whose bytes are consecutive in that order."""
    for axis in walk.axes:
        if axis.tracks[0] < 0:
            walk = walk.moved(axis, axis.size - 1)
    axes = walk.axes[::-1]
    order = sorted(range(len(axes)), key=lambda dim: -abs(axes[dim].tracks[0]))
    values = np.flip(values, tuple(dim for dim, axis in enumerate(axes) if axis.tracks[0] < 0)).transpose(order)
    steps = [abs(axes[dim].tracks[0]) for dim in order]

    def sums_of(block: Block) -> Array:
        items = np.ascontiguousarray(resolve(values[block], walk.source.element))
        outer, length = items.ndim, items.itemsize
        while outer and steps[outer - 1] == length:
            outer -= 1
            length *= items.shape[outer]
        firsts = *block[:outer], *(slice(cut.start, cut.start + 1) for cut in block[outer:])
        starts = positions(values.shape, firsts, walk.origins[0], steps).ravel()
        rows = items.reshape(-1).view(np.uint8).reshape(-1, length)
        sums = np.zeros(2, np.uint64)
        for head in np.unique(starts % _GROUP_BYTES):
            alike = starts % _GROUP_BYTES == head
            sums += _sums(rows[alike] != 0 if task.bools else rows[alike], starts[alike], int(head))
        return sums

    extents = block_shape([axes[dim] for dim in reversed(order)], values.itemsize)
    run_pieces(sums_of, blocks(values.shape, extents), totals[:2].__iadd__)


def _sums(rows: Array, starts: Array, head: int) -> Array:
    """Of rows that start `head` bytes into a group. The sums are linear, so zeros may fill the groups up."""
    count, length = rows.shape
    groups = -(-(head + length) // _GROUP_BYTES)
    padded = np.zeros((count, groups * _GROUP_BYTES), np.uint8)
    padded[:, head : head + length] = rows
    weighted = padded.view("<u4").reshape(-1, 4).astype(np.uint64) @ _LANE_KEYS
    keys = _mixed(np.add.outer(starts // _GROUP_BYTES, np.arange(groups)).ravel().astype(np.uint64))
    return np.array([weighted @ (keys | 1), weighted @ (keys >> 32 | keys << 32 | 1)])


def _mixed(groups: Array) -> Array:
    """SplitMix64's outputs of these numbers, counted from 0, for the seed 0."""
    state = (groups + 1) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(state ^ state >> 31)
