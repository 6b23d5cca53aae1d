"""Moves on the host with `out=`, beside eager torch on all threads and beside NumPy on one.

Run from the checkout: python -m benchmarks.numpy_path [WORKLOADS...]
"""

import timeit
from collections.abc import Callable
from dataclasses import replace
from statistics import geometric_mean, median

import click
import torch
from rich.console import Console
from rich.table import Table

from tritensor.perf.cases import MOVES, Case
from tritensor.perf.peers import peer_call
from tritensor.perf.trials import HostTrial
from tritensor.perf.workloads import select

TRAFFIC = 32 * 2**20
COLUMNS = ("torch, into out", "torch, allocating", "NumPy, 1 thread")


def seconds(call: Callable[[], object] | None, threads: int) -> float:
    """The median of the calls that fit in 30 ms, and of three at least."""
    assert call
    torch.set_num_threads(threads)
    first = timeit.timeit(call, number=1)
    return median(timeit.repeat(call, number=1, repeat=max(int(0.03 / first), 3)))


def measure(case: Case, threads: int) -> tuple[float, list[float]]:
    """Our time, and our speed over that of each peer in COLUMNS."""
    trial = HostTrial(replace(case, out_format=None))
    if not trial.check():
        raise click.ClickException(f"wrong result for {case}")
    alone = seconds(peer_call("numpy", trial), 1) / seconds(trial.ours(), 1)
    # Ours goes first, since torch's threads spin for a while after each call.
    taken = seconds(trial.ours(), threads)
    into_out, allocating = (seconds(peer_call("torch", each), threads) for each in (trial, HostTrial(case)))
    return taken, [into_out / taken, allocating / taken, alone]


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1)
def main(workloads: tuple[str, ...]) -> None:
    threads, rows = torch.get_num_threads(), []
    table = Table("workload", "GB/s", *COLUMNS, title=f"Our speed over each peer's, with {threads} threads")
    for workload in select(workloads or ("basic", "real")):
        case = workload.case().resized(TRAFFIC)
        if case.op in MOVES:
            taken, ratios = measure(case, threads)
            rows.append(ratios)
            table.add_row(workload.name, f"{case.traffic / taken / 1e9:.1f}", *(f"{each:.2f}" for each in ratios))
    table.add_section()
    for title, summary in (("geometric mean", geometric_mean), ("worst", min)):
        table.add_row(title, "", *(f"{summary(column):.2f}" for column in zip(*rows, strict=True)))
    Console().print(table)


if __name__ == "__main__":
    main()
