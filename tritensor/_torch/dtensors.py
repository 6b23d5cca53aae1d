"""Moves on DTensors, shard by shard.

This is done here and not through `register_sharding`, whose cache forgets `dims` and then gives wrong data.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from tritensor._layout import formats
from tritensor._layout.layout import Ints
from tritensor._torch import calls, operators
from tritensor._torch.calls import Request


def move(x: Any, request: Request) -> Tensor:
    shape, local = tuple(x.shape), _local_request(x, request)
    if request.order is None:
        strides = formats.preserved_strides(shape, x.stride())
        local = local._replace(order=formats.stride_order(shape, strides))
    else:
        strides = formats.packed_strides(shape, request.order)
    # Every summand of a pending sum gets the whole gradient.
    shard = x.to_local(grad_placements=[Replicate() if place.is_partial() else place for place in x.placements])
    return DTensor.from_local(calls.move(shard, local), x.device_mesh, x.placements, shape=x.shape, stride=strides)


def move_out(x: Any, request: Request, out: Any) -> None:
    if not (isinstance(x, DTensor) and isinstance(out, DTensor)):
        raise TypeError("x and out must both be DTensors, or neither; use to_local() or DTensor.from_local()")
    if (x.device_mesh, x.placements, x.shape) != (out.device_mesh, out.placements, out.shape):
        raise ValueError(
            f"out has shape {tuple(out.shape)} and placements {out.placements}, but x has {tuple(x.shape)} and "
            f"{x.placements}, or another mesh; expand and redistribute x to match"
        )
    calls.check_not_recorded(x, out, *request.tensors)
    local = _local_request(x, request)
    with torch.no_grad():
        calls.move_out(x.to_local(), local, out.to_local())
    _note_write(out)


def flip_in_place(x: Any, dims: Ints) -> None:
    request = calls.request_for(x, dims, None, formats.PRESERVE, None, None, None, None)
    calls.check_not_a_recorded_leaf(x)
    if x.requires_grad and torch.is_grad_enabled():
        x.copy_(move(x, request))
        return
    _local_request(x, request)
    with torch.no_grad():
        calls.flip_in_place(x.to_local(), dims)
    _note_write(x)


def _move_from_operator(cls: type, operator: Any, types: Any, arguments: tuple[Any, ...], keywords: Any) -> Tensor:
    """torch.func hides a DTensor in a plain-looking wrapper, and only the operator gets to see it."""
    x, dims, dtype, order, follow, *options = arguments
    return move(x, Request(dims, dtype, order, tuple(options[:3]), tuple(options[3:]), follow))


def _note_write(x: Tensor) -> None:
    """A DTensor's version is counted apart from its shard's."""
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(x)


def _local_request(x: Any, request: Request) -> Request:
    if not isinstance(x, DTensor):
        raise TypeError("scale, bias or samples is a DTensor, but x is not; pass its .full_tensor()")
    for place in x.placements:
        if _sharded_dim(place, x.ndim) in request.dims:
            raise ValueError(
                f"cannot flip dim {_sharded_dim(place, x.ndim)}, which is sharded (placements {x.placements}); "
                "redistribute the DTensor first, to Replicate() or to a Shard of another dim"
            )
        has_terms = any(term is not None for term in (*request.tensors[:2], *request.numbers))
        if place.is_partial() and (has_terms or request.dtype != x.dtype):
            raise ValueError(f"a cast, scale or bias does not commute with {place}; redistribute the DTensor first")
    return request._replace(tensors=tuple(None if each is None else _shard_beside(x, each) for each in request.tensors))


def _shard_beside(x: DTensor, option: Any) -> Any:
    """What this rank's shard needs of a `scale`, `bias` or mask. A plain tensor counts as replicated."""
    mesh = x.device_mesh
    if not isinstance(option, DTensor):
        option = DTensor.from_local(option, mesh, [Replicate()] * mesh.ndim)
    if option.device_mesh != mesh:
        raise ValueError(f"scale, bias or samples is on {option.device_mesh}, but x is on {mesh}; use one mesh")
    option = option[(None,) * (x.ndim - option.ndim)] if option.ndim < x.ndim else option
    placements, gradients = [], []
    for place in x.placements:
        dim = _sharded_dim(place, x.ndim)
        varies = dim is not None and option.shape[dim] == x.shape[dim]
        placements.append(place if varies else Replicate())
        # What is broadcast over the shards gets a part of its gradient from each.
        gradients.append(place if varies else Replicate() if dim is None else Partial())
    return option.redistribute(mesh, placements).to_local(grad_placements=gradients)


def _sharded_dim(placement: Any, rank: int) -> int | None:
    # A strided shard is no `Shard` in newer releases.
    return None if placement.is_replicate() or placement.is_partial() else placement.dim % rank


torch.library.register_torch_dispatch("tritensor::move", DTensor, _move_from_operator, lib=operators.LIBRARY)
