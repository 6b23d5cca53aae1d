"""`equal`. Dynamo traces this file."""

from __future__ import annotations

from typing import Any, overload

from tritensor._arrays import kinds
from tritensor._arrays.operand import NoMemory
from tritensor._arrays.untraced import fx_leaf, untraced
from tritensor._comparing import equal_in_memory
from tritensor._moves.route import torch_must_see
from tritensor._types import Array, Out

_in_memory = untraced(equal_in_memory.equal)


@overload
def equal(a: Array, b: Array, *, equal_nan: bool = False, bitwise: bool = False, out: None = None) -> bool: ...
@overload
def equal(a: Array, b: Array, *, equal_nan: bool = False, bitwise: bool = False, out: Out) -> Out: ...
@fx_leaf
def equal(a: Array, b: Array, *, equal_nan: bool = False, bitwise: bool = False, out: Array | None = None) -> Any:
    """Whether `a` and `b` have one shape and equal values, as `torch.equal`, in one pass that stops early.

    NaN equals nothing unless `equal_nan`. `bitwise` asks for the same dtype and the same bits.
    `out`, a 0-d bool array on the same device, takes the answer with no host synchronisation.

    >>> import numpy as np, tritensor as tt
    >>> tt.equal(np.array([0.0, 1]), np.array([-0.0, 1])), tt.equal(np.array(0.0), np.array(-0.0), bitwise=True)
    (True, False)
    """
    arguments = a, b, bool(equal_nan), bool(bitwise), out
    if not (kinds.is_torch(a) and kinds.is_torch(b) and (out is None or kinds.is_torch(out))):
        return _in_memory(*arguments)
    if not torch_must_see((a, b, out)):
        try:
            return equal_in_memory.equal(*arguments)
        except NoMemory:
            pass
    from tritensor._torch import calls

    return calls.equal(*arguments)  # type: ignore[arg-type]
