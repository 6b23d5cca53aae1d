"""The totals that reductions add to. Many reductions share one buffer, so that one read brings them all."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from tritensor._arrays.devices import CPU, before_read_back
from tritensor._arrays.operand import Operand
from tritensor._executors.selection import executor_for
from tritensor._layout.layout import Ints
from tritensor._ops.writing import scratch
from tritensor._plan.elements import WORDS
from tritensor._plan.forms import form_of
from tritensor._plan.tasks import TOTALS

_SLOT = form_of((TOTALS,), (1,), WORDS[8])

# A device, and a function that starts a reduction there into the slot it is given.
Job = tuple[str, Callable[[Operand], None]]


def run_jobs(jobs: Sequence[Job]) -> list[Ints]:
    """Each job's totals. All are started before any is read, with one synchronisation for each device."""
    buffers = {device: _zeros(count, device) for device, count in Counter(device for device, _ in jobs).items()}
    used = dict.fromkeys(buffers, 0)
    for device, start in jobs:
        start(buffers[device].seen_as(_SLOT, used[device] * _SLOT.high))
        used[device] += 1
    results = {device: iter(_read(buffer)) for device, buffer in buffers.items()}
    return [tuple(next(results[device])) for device, _ in jobs]


def _zeros(slots: int, device: str) -> Operand:
    buffer = scratch(form_of((slots, TOTALS), (TOTALS, 1), WORDS[8]), device)
    if executor_for(device).moves_data:
        if device == CPU:
            buffer.owner.fill(0)
        else:
            buffer.owner.zero_()
    return buffer


def _read(buffer: Operand) -> list[list[int]]:
    if not executor_for(buffer.device).moves_data:
        return [[0] * TOTALS] * buffer.form.shape[0]
    before_read_back.get()()
    raw = buffer.owner if buffer.device == CPU else buffer.owner.cpu().numpy()
    rows: list[list[int]] = raw.view(np.uint64).reshape(-1, TOTALS).tolist()
    return rows
