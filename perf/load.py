"""Whether other processes took the cores that a timing needed.

torch's threads meet at a barrier after each op. If one has lost its core, an op of 50 µs takes a whole time slice.
"""

import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

# Of a core. Sharing one with a busy process loses a half.
_TOLERATED = 0.25
# The system counts in steps of 10 ms, so two readings can differ by this much with nothing running.
_COUNTING_ERROR = 0.02


class Reading(NamedTuple):
    seconds: float
    others: float  # processor seconds that went to other processes, or to other virtual machines
    cores: int  # that this process may use


def read() -> Reading | None:
    """None outside Linux."""
    if sys.platform != "linux":
        return None
    ours, ticks = {f"cpu{core}" for core in os.sched_getaffinity(0)}, 0
    for name, *counts in map(str.split, Path("/proc/stat").read_text().splitlines()):
        if name in ours:
            user, nice, system, _idle, _waiting, _interrupts, _soft_interrupts, stolen = map(int, counts[:8])
            ticks += user + nice + system + stolen
    return Reading(time.perf_counter(), ticks / os.sysconf("SC_CLK_TCK") - time.process_time(), len(ours))


def was_crowded(before: Reading | None, after: Reading | None, threads: int) -> bool:
    """Whether, between the readings, too few cores were left for so many threads."""
    if not (before and after):
        return False
    taken = (after.others - before.others - _COUNTING_ERROR) / (after.seconds - before.seconds)
    spare = max(after.cores - threads, 0)
    return taken > spare + _TOLERATED
