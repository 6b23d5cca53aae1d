"""Fills Triton's disk cache with the kernels of WORKLOADS, on every core.

A sweep compiles one kernel at a time, and the GPU stands idle meanwhile. With no GPU, this compiles for sm_90.
"""

import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from typing import Any

import click

from tritensor._arrays.devices import has_gpu
from tritensor._triton import internals, targets, tuning
from tritensor._triton.launch import Launch, launches_for
from tritensor.kernels.schedule import DEFAULT_SETTING, SETTINGS
from tritensor.perf.cases import Case
from tritensor.perf.tuner import plans_of
from tritensor.perf.workloads import select

# Each holds a context on the GPU, of about half a gigabyte.
MOST_PROCESSES = 14


def launches_of(case: Case, card: Any, every_setting: bool = False) -> Iterator[Launch]:
    for plan in plans_of(case):
        for setting in SETTINGS if every_setting and tuning.pattern_of(plan) else [DEFAULT_SETTING]:
            yield from launches_for(plan, targets.has_native_float8(card), setting)


def compile_case(case: Case, every_setting: bool) -> int:
    """Gives the number of launches that are now ready."""
    on_gpu = has_gpu()
    card = internals.active_driver().get_current_target() if on_gpu else targets.named_target(targets.DEFAULT_TARGET)
    launches = list(launches_of(case, card, every_setting))
    for launch in launches:
        compiled = targets.compiled_for(launch.variant, card)
        if on_gpu:
            # Loading it makes Triton 3.6 build its launcher from C, which takes about as long again.
            compiled[launch.grid]
    return len(launches)


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1)
@click.option("--every-setting", is_flag=True, help="All that `tritensor tune` tries, and not only the default.")
def main(workloads: tuple[str, ...], every_setting: bool) -> None:
    cases = [workload.case() for workload in select(workloads or None)]
    # Once, for all the processes. It does not start CUDA, which could not be forked.
    import_module("torch")
    processes = min(len(os.sched_getaffinity(0)), len(cases), MOST_PROCESSES)
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
        jobs = [pool.submit(compile_case, case, every_setting) for case in cases]
    # Only now, so that a kernel that fails to compile does not hold back the others.
    ready = sum(job.result() for job in jobs)
    click.echo(f"{ready} launches of {len(cases)} workloads are compiled.")


if __name__ == "__main__":
    main()
