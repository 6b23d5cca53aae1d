"""Seeing moves on fake tensors, which reach no kernel. Each op that is or hides a move is replayed on the meta device.

Above that point a fake tensor takes its own device's paths, so autocast and fused attention are as in a real step.
"""

import threading
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from functools import cache
from typing import Any

from tritensor._arrays import torch_internals
from tritensor.perf.recording.places import called_under
from tritensor.perf.recording.tally import Tally

# Ops that a fake tensor gets whole, and whose kernel ends in a `copy_`.
_END_IN_A_COPY = {"clone", "_to_copy", "constant_pad_nd", "slice_scatter", "select_scatter", "_reshape_copy"}
# These use fake tensors to work out shapes, for ops that run later or never.
_TRACERS = (
    "torch._dynamo.convert_frame",
    "torch._functorch._aot_autograd",
    "torch._inductor",
    "torch._export",
    "torch.export",
    "torch.fx.experimental.proxy_tensor",
    "torch.fx.passes",
    "torch.distributed.tensor._sharding_prop",
)


class _Thread(threading.local):
    in_an_op = False  # torch works out some results with further ops, which no real kernel would call
    replaying = False


_thread = _Thread()
_tallies: list[Tally] = []
_names: set[str] = set(_END_IN_A_COPY)


@contextmanager
def watching(tally: Tally, names: Set[str]) -> Iterator[None]:
    """`names` are the ops that are watched on the meta device."""
    _wrap_once()
    _names.update(names)
    _tallies.append(tally)
    try:
        yield
    finally:
        _tallies.remove(tally)


def is_replaying() -> bool:
    return _thread.replaying


@cache
def _wrap_once() -> None:
    torch_internals.wrap_fake_dispatch(_watched)


def _watched(dispatch: Callable[..., Any]) -> Callable[..., Any]:
    def watched(mode: Any, op: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if _thread.in_an_op or not _tallies:
            return dispatch(mode, op, types, arguments, options)
        _thread.in_an_op = True
        try:
            result = dispatch(mode, op, types, arguments, options)
            is_watched = op.name().removeprefix("aten::") in _names or op.namespace == "tritensor"
            if is_watched and result is not NotImplemented and not called_under(_TRACERS):
                _replay(op, arguments, dict(options or {}), result)
            return result
        finally:
            _thread.in_an_op = False

    return watched


def _replay(op: Any, arguments: Any, options: dict[str, Any], result: object) -> None:
    is_a_copy = op.name() in ("aten::copy_", "aten::_to_copy")
    if is_a_copy and len({x.device for x in torch_internals.tensors_in((arguments, result))}) > 1:
        return  # a transfer
    options.pop("device", None)
    _thread.replaying = True
    try:
        with _tallies[-1].guarded():
            if any(torch_internals.depend_on_data(x.shape) for x in torch_internals.tensors_in((arguments, result))):
                raise ValueError("its size depends on data, which fake tensors lack")
            torch_internals.run_on_meta_twins(op, arguments, options)
    finally:
        _thread.replaying = False
