"""The one route. Every move is checked, planned and run here, unless torch must first see it as an operator.

Dynamo traces this file.
"""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tritensor._arrays import kinds
from tritensor._arrays.operand import NoMemory
from tritensor._arrays.untraced import torch_internals, untraced
from tritensor._moves import in_memory
from tritensor._moves.move import NO_EXTRAS, Check, Extras


class _State(threading.local):
    direct = False


_state = _State()


def run(
    check: Check, options: tuple[Any, ...], sources: Sequence[Any], extras: Extras = NO_EXTRAS, out: Any = None
) -> Any:
    """`options` are the op's own arguments, which go to `check`. They must be hashable, since plans are cached."""
    if not torch_must_see((*sources, out) if extras is NO_EXTRAS else (*sources, out, *extras)):
        try:
            return in_memory.run(check, options, sources, extras, out, not _state.direct)
        except NoMemory:
            # Asking beforehand whether each tensor has memory would cost every call a tenth of its time.
            pass
    if kinds.is_torch(sources[0]) and (out is None or kinds.is_torch(out)):
        from tritensor._torch import calls

        return calls.run(check, options, sources, extras, out)
    return _beside_torch(check, options, sources, extras, out)


def torch_must_see(values: Sequence[object]) -> bool:
    """Whether autograd, a tracer or a tensor subclass may need to see a call with these arguments."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if torch.compiler.is_dynamo_compiling():
        return True
    internals = torch_internals()
    return bool(internals.dynamo_is_watching() or internals.must_see(values)) and not _state.direct


@contextmanager
def direct() -> Iterator[None]:
    """For code inside a torch kernel, where torch has already seen the op and will count the write itself."""
    before, _state.direct = _state.direct, True
    try:
        yield
    finally:
        _state.direct = before


@untraced
def _beside_torch(check: Check, options: tuple[Any, ...], sources: Sequence[Any], extras: Extras, out: Any) -> Any:
    """An operator gives a torch tensor and writes only to one, so autograd cannot follow this call."""
    for value in (*sources, *extras, out):
        if kinds.is_torch(value):
            kinds.torch_tensors().check_not_recorded(value)
    return in_memory.run(check, options, sources, extras, out)
