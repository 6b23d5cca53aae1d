"""Sector waste: the bytes in the 32-byte sectors that a program touches, over the bytes that it uses."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tritensor._arrays.operand import Operand
from tritensor._executor import Extras
from tritensor._plan.regions import Plan
from tritensor._plan.walk import VECTOR_BYTES
from tritensor._triton.internals import interpret_programs
from tritensor._triton.launch import Launch

_SECTOR_BYTES = 32
_SAMPLED_BLOCKS = 24
# Made-up addresses. Only the two sides are counted, and they lie above the extras.
_EXTRAS, _SIDES = 2**40, 2**60


def sector_waste(launch: Launch, arrays: Sequence[Operand], extras: Extras) -> tuple[float, ...]:
    """For reads and, in a move, writes. A sample of blocks is interpreted at made-up addresses, touching no memory."""

    def placed(operand: Operand, base: int) -> Operand:
        # Each array starts in the first half of a sector, as it would from a GPU's allocator.
        form = operand.form
        return Operand(form, base + (form.phase + form.low) % VECTOR_BYTES - form.low, None)

    arguments = launch.arguments(
        [placed(array, _SIDES + place * 2**50) for place, array in enumerate(arrays)],
        [placed(extra, _EXTRAS) if isinstance(extra, Operand) else extra for extra in extras],
    )
    touched: dict[str, list[NDArray[np.uint64]]] = {}

    def note(kind: str, starts: NDArray[np.uint64], size: int) -> bool:
        starts = starts[starts >= _SIDES // 2]
        touched.setdefault(kind, []).append(np.add.outer(starts, np.arange(size, dtype=np.uint64)).ravel())
        return False

    blocks = launch.programs
    totals = {
        kind: np.zeros(2) for kind in (["load", "store"] if Plan((launch.regions[0].region,)).writes else ["load"])
    }
    for block in np.random.default_rng(0).choice(blocks, min(blocks, _SAMPLED_BLOCKS), replace=False):
        interpret_programs(launch.variant, arguments, blocks, [int(block)], note)
        for kind, total in totals.items():
            used = np.unique(np.concatenate(touched.pop(kind, [np.empty(0, np.uint64)])))
            total += np.unique(used // _SECTOR_BYTES).size * _SECTOR_BYTES, used.size
    return tuple(float(paid / max(used, 1)) for paid, used in totals.values())
