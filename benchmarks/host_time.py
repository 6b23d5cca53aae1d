"""Host costs, which need no GPU: a descriptor, a call beside a bare Triton dispatch, and what `accelerate` adds.

Run from the checkout: python -m benchmarks.host_time
"""

import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import triton
import triton.language as tl
from rich.console import Console
from rich.table import Table

import tritensor as tt
from tests.executors.null_gpu import NullGpus
from tritensor.perf.workloads import select

VIEWS = 200_000


@triton.jit
def plain_copy(source: tl.tensor, target: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + index, tl.load(source + index, index < count), index < count)


def microseconds(*calls: Callable[[], object], rounds: int = 200) -> list[float]:
    """The best of the rounds, taken in turn so that all see the same machine."""
    taken = [[timeit.timeit(call, number=200) / 200 * 1e6 for call in calls] for _ in range(rounds)]
    return [min(times) for times in zip(*taken, strict=True)]


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def descriptor_rows() -> list[tuple[str, float, float]]:
    theirs = torch.empty(4, 5, 6, 7, 8)
    ours, kept, sizes = tt.wrap(theirs), [], []
    for x in (ours, theirs):
        before = resident_bytes()
        kept.append([x.permute(4, 3, 2, 1, 0) for _ in range(VIEWS)])
        sizes.append((resident_bytes() - before) / VIEWS)
    rows = [("rank-5 view, bytes", sizes[0], sizes[1])]
    for rank in (2, 5):
        times = microseconds(*(partial(x.as_strided, (2,) * rank, (3,) * rank, 1) for x in (ours, theirs)))
        rows.append((f"rank-{rank} as_strided, µs", times[0], times[1]))
    return rows


def calls() -> dict[str, Callable[[], object]]:
    found: dict[str, Callable[[], object]] = {}
    for workload in select("small"):
        case = workload.case()
        x = torch.empty(case.inputs[0].span, dtype=getattr(torch, case.dtype)).as_strided(
            case.shape, case.inputs[0].strides
        )
        dtype = getattr(torch, case.out_dtype)
        found[workload.name] = partial(tt.flip, x, list(case.flips), dtype=dtype, memory_format=case.out_format)
    x = torch.empty(100, 100)
    return found | {"contiguous": partial(tt.contiguous, x.T), "flip with out=": partial(tt.flip, x, 1, out=x.clone())}


def call_rows() -> list[tuple[str, float, float]]:
    source, target = torch.empty(4096), torch.empty(4096)
    times = {
        name: microseconds(call, lambda: plain_copy[(4,)](source, target, 4096, BLOCK=1024))
        for name, call in calls().items()
    }
    return [(f"{name}, µs", ours, bare) for name, (ours, bare) in times.items()]


def accelerated_rows() -> list[tuple[str, float, float]]:
    """On small tensors, with `min_bytes` set so that each call is left, or taken, for the reason given."""
    x, y, half = torch.ones(4, 4), torch.ones(4, 4), torch.ones(4, 4).half()
    turned = x.T
    timed: dict[str, tuple[Callable[[], object], int | None]] = {
        "add, which is not overridden": (partial(x.add, y), None),
        "copy_, too small": (partial(y.copy_, turned), None),
        "flip, too small": (partial(x.flip, 0), None),
        "cat, too small": (partial(torch.cat, [x, y]), None),
        "equal, too small": (partial(x.equal, y), None),
        "copy_ of a number": (partial(y.copy_, 2.0), None),  # type: ignore[arg-type]
        "copy_, dense": (partial(half.copy_, x), 0),
        "copy_, left for its cast": (partial(half.copy_, turned), 0),
        "copy_, left for its overlap": (partial(y[:, :2].copy_, y[:, 2:]), 0),
        "copy_, taken": (partial(y.copy_, turned), 0),
        "cat, taken": (partial(torch.cat, [x, y]), 0),
    }
    rows = []
    for name, (call, min_bytes) in timed.items():
        ours, plain = [], []
        for _ in range(20):
            plain += microseconds(call, rounds=10)
            with tt.accelerate(device="cpu", min_bytes=min_bytes):
                ours += microseconds(call, rounds=10)
        rows.append((f"{name}, µs", min(ours), min(plain)))
    return rows


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, NullGpus(folder, execute=False).host_as_gpu():
        tables = {"torch": descriptor_rows(), "bare dispatch": call_rows(), "no accelerate": accelerated_rows()}
    for peer, rows in tables.items():
        table = Table("", "tritensor", peer, "ratio")
        for name, ours, theirs in rows:
            table.add_row(name, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}")
        Console().print(table)
