"""Gloo ranks that stay up for a whole test module, because each takes seconds to import torch."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist


def _join(store, rank, count):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), count, rank)


def _run(function, *arguments):
    torch.manual_seed(0)
    return function(dist.get_rank(), *arguments)


@contextmanager
def ranks(count, folder):
    """Gives `run(function, *arguments)`, which calls `function(rank, *arguments)` on each and lists the results."""
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = [
            stack.enter_context(ProcessPoolExecutor(1, context, _join, (folder / "store", rank, count)))
            for rank in range(count)
        ]
        yield lambda *call: [started.result() for started in [pool.submit(_run, *call) for pool in pools]]
