"""What a call costs the host under `accelerate`, on the stand-in driver. It needs no GPU.

Run from the checkout: python -m benchmarks.accelerate_time
"""

import tempfile
import timeit
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import cycle

import torch
from rich.console import Console
from rich.table import Table

import tritensor as tt
from benchmarks.host_time import plain_copy
from tests.executors.null_gpu import NullGpus
from tritensor._accelerate.acceleration import Acceleration
from tritensor._accelerate.race import OURS, TORCH, Side

Call = Callable[[], object]
# A batch is shorter than a time slice, so that on a busy machine too the best one was not interrupted.
_ROUNDS, _CALLS = 40, 20
# More than any cache holds.
_LENGTHS = range(4000, 7000)


def microseconds(*entries: tuple[Call, Callable[[], AbstractContextManager[object]]]) -> list[float]:
    """Each call in its context. The best of the rounds, taken in turn so that all see the same machine."""
    best = [float("inf")] * len(entries)
    for _ in range(_ROUNDS):
        for place, (call, context) in enumerate(entries):
            with context():
                best[place] = min(best[place], *timeit.repeat(call, number=_CALLS, repeat=20))
    return [seconds / _CALLS * 1e6 for seconds in best]


def settled(call: Call, keeper: Side) -> Acceleration:
    """A run in which this side has won the call's race."""
    run = tt.accelerate(device="cpu", min_bytes=0, race=True)
    call()
    for kind in run._run.kinds.values():
        kind.keeper = keeper
    return run


def calls() -> dict[str, Callable[[torch.Tensor, torch.Tensor], object]]:
    return {
        "copy_": lambda x, y: y.copy_(x),
        "flip": lambda x, y: x.flip(0),
        "roll": lambda x, y: x.roll(1, 0),
        "cat of two": lambda x, y: torch.cat([x, y]),
    }


def tables() -> list[Table]:
    x, y = torch.ones(4, 4).T, torch.ones(4, 4)
    # Only the strides are new, so that torch's own time stays small and steady.
    memory = torch.ones(4 * _LENGTHS.stop)
    views = cycle([memory.as_strided((4, 4), (1, length)) for length in _LENGTHS])
    bare = partial(plain_copy[(4,)], torch.empty(4096), torch.empty(4096), 4096, BLOCK=1024)
    taken = Table("taken", "µs", "bare dispatch", "ratio", "of which the public call")
    public = {
        "copy_": partial(tt.copy, x, out=y),
        "flip": partial(tt.flip, x, [0]),
        "roll": partial(tt.roll, x, [1], [0]),
    }
    for name, function in calls().items():
        call, direct = partial(function, x, y), public.get(name, partial(tt.cat, [x, y]))
        ours, peer, inner = microseconds(
            (call, partial(settled, call, OURS)), (bare, nullcontext), (direct, nullcontext)
        )
        taken.add_row(name, f"{ours:.1f}", f"{peer:.1f}", f"{ours / peer:.2f}", f"{inner:.1f}")

    left = Table("with torch", "µs", "no accelerate", "added")
    rows: dict[str, tuple[Call, Callable[[], Acceleration]]] = {}
    for name, function in calls().items():
        same, new = partial(function, x, y), partial(lambda function: function(next(views), y), function)
        rows[f"{name}, won by torch"] = same, partial(settled, same, TORCH)
        rows[f"{name}, won by torch, new lengths"] = new, partial(settled, new, TORCH)
    any_size = partial(tt.accelerate, device="cpu", min_bytes=0, race=True)
    rows["copy_, too small"] = partial(y.copy_, x), partial(tt.accelerate, device="cpu")
    rows["copy_, dense"] = partial(y.copy_, y.clone()), any_size
    rows["copy_, left for its cast"] = partial(y.half().copy_, x), any_size
    rows["cat of two, contiguous"] = partial(torch.cat, [y, y]), any_size
    for name, (left_call, context) in rows.items():
        ours, plain = microseconds((left_call, context), (left_call, nullcontext))
        left.add_row(name, f"{ours:.1f}", f"{plain:.1f}", f"{ours - plain:.1f}")
    return [taken, left]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, NullGpus(folder, execute=False).host_as_gpu():
        Console(width=120).print(*tables())
