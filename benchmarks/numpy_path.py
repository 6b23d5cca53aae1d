"""Copies on the host with `out=`, beside eager torch on all threads and beside `np.copyto` on one.

Run from the checkout: python -m benchmarks.numpy_path [WORKLOADS...]
"""

import timeit
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean, median

import click
import numpy as np
import torch
from rich.console import Console
from rich.table import Table

import tritensor as tt
from tritensor.perf.cases import Case
from tritensor.perf.peers import peer_call
from tritensor.perf.trials import HostTrial
from tritensor.perf.workloads import select

TRAFFIC = 32 * 2**20
COLUMNS = ("torch, into out", "torch, allocating", "np.copyto, 1 thread")


def seconds(call: Callable[[], object] | None, threads: int) -> float:
    """The median of the calls that fit in 30 ms, and of three at least."""
    assert call
    torch.set_num_threads(threads)
    first = timeit.timeit(call, number=1)
    return median(timeit.repeat(call, number=1, repeat=max(int(0.03 / first), 3)))


def measure(case: Case, threads: int) -> tuple[float, list[float]]:
    """Our time, and our speed over that of each peer in COLUMNS."""
    trial = HostTrial(case)
    if not trial.check():
        raise click.ClickException(f"wrong result for {case}")
    x, out = trial.inputs[0], trial.expected
    x_tensor, out_tensor = tt.wrap(x).torch(), tt.wrap(out).torch()
    ours = partial(tt.flip, x, case.flips, out=out)
    alone = seconds(partial(np.copyto, out, np.flip(x, case.flips), "unsafe"), 1) / seconds(ours, 1)
    # Ours goes first, since torch's threads spin for a while after each call.
    taken = seconds(ours, threads)
    into_out = seconds(lambda: out_tensor.copy_(x_tensor.flip(case.flips) if case.flips else x_tensor), threads)
    return taken, [into_out / taken, seconds(peer_call("torch", trial), threads) / taken, alone]


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1)
def main(workloads: tuple[str, ...]) -> None:
    threads, rows = torch.get_num_threads(), []
    table = Table("workload", "GB/s", *COLUMNS, title=f"Our speed over each peer's, with {threads} threads")
    for workload in select(workloads or ("basic", "real")):
        case = workload.case().resized(TRAFFIC)
        if case.op == "copy" and not case.is_fused:
            taken, ratios = measure(case, threads)
            rows.append(ratios)
            table.add_row(workload.name, f"{case.traffic / taken / 1e9:.1f}", *(f"{each:.2f}" for each in ratios))
    table.add_section()
    for title, summary in (("geometric mean", geometric_mean), ("worst", min)):
        table.add_row(title, "", *(f"{summary(column):.2f}" for column in zip(*rows, strict=True)))
    Console().print(table)


if __name__ == "__main__":
    main()
