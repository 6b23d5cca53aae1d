"""Patterns size their blocks for a plain copy. This corrects for the registers and the set-up that a task adds.

The figures come from register and instruction counts for sm_90. None has been timed on a GPU.
"""

from tritensor._plan.schedule import MULTIPROCESSORS, Schedule
from tritensor._plan.tasks import Compare, Copy, Fingerprint, Task
from tritensor._plan.walk import VECTOR_BYTES, Walk


def doublings_for(walk: Walk, task: Task, usual: Schedule) -> int:
    """Of each thread's share of a block; negative for halvings."""
    config, may_grow = usual.config, usual.blocks >= 4 * MULTIPROCESSORS
    if isinstance(task, Fingerprint) and usual.pattern == "rows" and walk.item_bytes == VECTOR_BYTES:
        # It reads one side only, so a block has room for twice as much.
        return int(may_grow)
    if isinstance(task, Compare) and usual.pattern == "rows" and task.work.size <= 2 * walk.item_bytes:
        return 0
    if isinstance(task, Compare | Fingerprint):
        # Each item takes several registers, however narrow it is.
        halvings = {1: 2, 2: 1}.get(walk.item_bytes, 0)
        return -halvings if hasattr(config, "lanes") else -1 - halvings
    if not (isinstance(task, Copy) and walk.tracks):
        return 0
    if usual.pattern == "spans":
        return -2
    if not task.work:
        return 0
    if usual.pattern == "interleaved" and may_grow and config.channels in (3, 4) and task.work.size == 4:
        # A thread loads each channel's terms once, however many pixels it has.
        byte_vectors = config.source_vector > 1 == walk.source.element.size and config.pixels <= 8
        # A float32 target that is interleaved holds a whole block in registers twice.
        roomy = config.channels == 3 and (walk.target.element.size == 2 or walk.axes[0].size > config.channels)
        return 1 + (byte_vectors and roomy and task.wanted is None)
    return -1 if usual.pattern == "tiles" and walk.item_bytes == 1 else 0
