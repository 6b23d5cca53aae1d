"""The one route. Every move is checked, planned and run here, unless torch must first see it as an operator.

Dynamo traces this file.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from tritensor._arrays import kinds
from tritensor._arrays.operand import NoMemory
from tritensor._arrays.untraced import torch_internals, untraced
from tritensor._moves import in_memory
from tritensor._moves.move import NO_EXTRAS, Check, Extras
from tritensor._types import Array


def run(
    check: Check, options: tuple[Any, ...], sources: Sequence[Any], extras: Extras = NO_EXTRAS, out: Any = None
) -> Array:
    """`options` are the op's own arguments, which go to `check`. They must be hashable, since plans are cached."""
    x, torch = sources[0], sys.modules.get("torch")
    if torch is None:
        return in_memory.run(check, options, sources, extras, out)
    if not (torch.compiler.is_dynamo_compiling() or torch_internals().dynamo_is_watching()):
        alone = extras is NO_EXTRAS and len(sources) == 1
        if alone and type(x) is torch.Tensor and (result := _replay()(check, options, x, out)) is not None:
            return result
        try:
            if not torch_internals().must_see((x, out) if alone else (*sources, out, *extras)):
                return in_memory.run(check, options, sources, extras, out)
        except NoMemory:
            # Asking beforehand whether each tensor has memory would cost every call a tenth of its time.
            pass
    if kinds.is_torch(x) and (out is None or kinds.is_torch(out)):
        from tritensor._torch import calls

        return calls.run(check, options, sources, extras, out)
    return _beside_torch(check, options, sources, extras, out)


def torch_must_see(values: Sequence[object]) -> bool:
    """Whether autograd, a tracer or a tensor subclass may need to see a call with these torch tensors."""
    if sys.modules["torch"].compiler.is_dynamo_compiling():
        return True
    return bool(torch_internals().dynamo_is_watching() or torch_internals().must_see(values))


@contextmanager
def direct() -> Iterator[None]:
    """For code inside a torch kernel: calls go straight to memory, and leave version counters alone."""
    thread = torch_internals().thread
    before, thread.in_kernel = thread.in_kernel, True
    try:
        yield
    finally:
        thread.in_kernel = before


@cache
def _replay() -> Callable[..., Array | None]:
    from tritensor._torch.replay import replay

    return replay


@untraced
def _beside_torch(check: Check, options: tuple[Any, ...], sources: Sequence[Any], extras: Extras, out: Any) -> Array:
    """An operator gives a torch tensor and writes only to one, so autograd cannot follow this call."""
    for value in (*sources, *extras, out):
        if kinds.is_torch(value):
            kinds.torch_tensors().check_not_recorded(value)
    return in_memory.run(check, options, sources, extras, out)
