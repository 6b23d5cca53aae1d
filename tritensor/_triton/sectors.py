"""Sector waste: the bytes in the 32-byte sectors that a program touches, over the bytes that it uses."""

import numpy as np
from numpy.typing import NDArray

from tritensor._plan.forms import Form
from tritensor._plan.plans import Plan
from tritensor._plan.walk import VECTOR_BYTES
from tritensor._triton.internals import interpret_programs
from tritensor._triton.launch import Launch

_SECTOR_BYTES = 32
_SAMPLED_BLOCKS = 24
# Made-up addresses. Only the two sides are counted, and they lie above the extras.
_EXTRAS, _SIDES = 2**40, (2**60, 2**62)


def sector_waste(plan: Plan, launch: Launch, forms: tuple[Form, Form]) -> tuple[float, ...]:
    """For reads and, in a move, writes. A sample of blocks is interpreted at made-up addresses, touching no memory."""
    addresses = []
    for base, form, side in zip(_SIDES, forms, (plan.walk.source, plan.walk.target), strict=True):
        # Each array starts in the first half of a sector, as it would from a GPU's allocator.
        addresses.append(base + (side.phase - side.start + form.low) % VECTOR_BYTES - form.low)
    arguments = launch.arguments(addresses[0], addresses[1], (_EXTRAS,) * len(plan.task.extras))
    touched: dict[str, list[NDArray[np.uint64]]] = {}

    def note(kind: str, starts: NDArray[np.uint64], size: int) -> bool:
        starts = starts[starts >= _SIDES[0] // 2]
        touched.setdefault(kind, []).append(np.add.outer(starts, np.arange(size, dtype=np.uint64)).ravel())
        return False

    blocks = launch.schedule.blocks
    totals = {kind: np.zeros(2) for kind in (["load", "store"] if plan.writes else ["load"])}
    for block in np.random.default_rng(0).choice(blocks, min(blocks, _SAMPLED_BLOCKS), replace=False):
        interpret_programs(launch.variant, arguments, blocks, [int(block)], note)
        for kind, total in totals.items():
            used = np.unique(np.concatenate(touched.pop(kind)))
            total += np.unique(used // _SECTOR_BYTES).size * _SECTOR_BYTES, used.size
    return tuple(float(paid / used) for paid, used in totals.values())
