"""Sector waste: the bytes in the 32-byte sectors that a program touches, over the bytes that it uses."""

import numpy as np
from numpy.typing import NDArray

from tritensor._executors.triton_path.internals import interpret_programs
from tritensor._executors.triton_path.launch import Launch
from tritensor._plan.forms import Form
from tritensor._plan.planner import Plan
from tritensor._plan.walk import VECTOR_BYTES

_SECTOR_BYTES = 32
_SAMPLED_BLOCKS = 24


def sector_waste(plan: Plan, launch: Launch, forms: tuple[Form, Form]) -> tuple[float, ...]:
    """For reads and, in a copy, writes. A sample of blocks is interpreted at made-up addresses, touching no memory."""
    addresses = []
    for base, form, side in zip((2**60, 2**62), forms, (plan.walk.source, plan.walk.target), strict=True):
        # Each array starts in the first half of a sector, as it would from a GPU's allocator.
        addresses.append(base + (side.phase - side.start + form.low) % VECTOR_BYTES - form.low)
    flag = np.ones((), np.bool_)
    arguments = launch.arguments(addresses[0], addresses[1], flag.ctypes.data if plan.rule else None)
    touched: dict[str, list[NDArray[np.uint64]]] = {}

    def note(kind: str, starts: NDArray[np.uint64], size: int) -> bool:
        if plan.rule and (starts == flag.ctypes.data).all():
            return True
        touched.setdefault(kind, []).append(np.add.outer(starts, np.arange(size, dtype=np.uint64)).ravel())
        return False

    blocks = launch.schedule.blocks
    totals = {kind: np.zeros(2) for kind in (["load"] if plan.rule else ["load", "store"])}
    for block in np.random.default_rng(0).choice(blocks, min(blocks, _SAMPLED_BLOCKS), replace=False):
        interpret_programs(launch.variant, arguments, blocks, [int(block)], note)
        for kind, total in totals.items():
            used = np.unique(np.concatenate(touched.pop(kind)))
            total += np.unique(used // _SECTOR_BYTES).size * _SECTOR_BYTES, used.size
    return tuple(float(paid / used) for paid, used in totals.values())
