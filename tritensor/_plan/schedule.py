"""How a walk is cut into blocks for a GPU."""

from typing import Any, NamedTuple

from tritensor._plan.walk import VECTOR_BYTES, Side, Walk

# These figures are estimates from how an H100 works. None has been timed on a GPU.
WARPS = 4
THREADS = 32 * WARPS
MULTIPROCESSORS = 132
# Bytes read plus written by one block: two vectors a thread, and 256 programs for a 1 MB copy.
BLOCK_TRAFFIC = 16384


class Schedule(NamedTuple):
    """What one access pattern in `kernels/` needs to cover a walk."""

    pattern: str
    reason: str
    config: Any  # compile-time, so it holds no size that changes from step to step
    geometry: tuple[Any, ...]  # run-time integers, nested
    blocks: int
    source: Side  # where each pointer starts
    target: Side
    vectors: tuple[int, int]  # items in one aligned access, on each side


def full_vector(walk: Walk) -> int:
    """Sized by the wider side, so that adjacent lanes touch adjacent addresses on both."""
    return VECTOR_BYTES // walk.item_bytes


def lanes_per_block(walk: Walk, items_per_lane: int) -> int:
    traffic = items_per_lane * (walk.source.element.size + walk.target.element.size)
    return min(max(power_of_two(ceil_div(BLOCK_TRAFFIC, traffic)), THREADS), 8 * THREADS)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
