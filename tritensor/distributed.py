"""Checks across the processes of `torch.distributed`."""

from typing import Any as _Any

from tritensor import _optional

__all__ = ["diverged"]


def diverged(state: _Any, group: _Any = None) -> list[str]:
    """The sorted names of the leaves that differ between the ranks of `group`, the same on every rank.

    Every rank of the group must call it. They exchange fingerprints, and never tensors. A leaf that some rank lacks
    counts as differing. A DTensor differs where two ranks hold the same part of it, but not the same values.

    >>> import torch, torch.distributed as dist, tritensor as tt
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # torchrun would give more
    >>> tt.distributed.diverged(torch.nn.Linear(2, 2).state_dict())
    []
    >>> dist.destroy_process_group()
    """
    _optional.require("torch")
    from tritensor._comparing import collectives

    return collectives.diverged(state, group)
