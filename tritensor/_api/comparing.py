"""`equal`."""

from typing import Any, TypeVar, overload

from tritensor._api.routing import are_tensors, is_followed, is_proxy, record
from tritensor._arrays import kinds
from tritensor._comparing import equal as equality
from tritensor._ops.untraced import untraced

Out = TypeVar("Out")


@overload
def equal(a: Any, b: Any, *, equal_nan: bool = False, bitwise: bool = False, out: None = None) -> bool: ...
@overload
def equal(a: Any, b: Any, *, equal_nan: bool = False, bitwise: bool = False, out: Out) -> Out: ...
def equal(a: Any, b: Any, *, equal_nan: bool = False, bitwise: bool = False, out: Any = None) -> Any:
    """Whether `a` and `b` have one shape and equal values, as `torch.equal`, in one pass that stops early.

    NaN equals nothing unless `equal_nan`. `bitwise` asks for the same dtype and the same bits.
    `out`, a 0-d bool array on the same device, takes the answer with no host synchronisation.
    """
    if not (is_followed(a) or is_followed(b) or (out is not None and is_followed(out))):
        return equality.equal(a, b, equal_nan, bitwise, out)
    if any(is_proxy(value) for value in (a, b, out)):
        return record(equal, a, b, equal_nan=equal_nan, bitwise=bitwise, out=out)
    if are_tensors(a, out) and kinds.is_torch(b):
        from tritensor._torch import calls

        return calls.equal(a, b, equal_nan, bitwise, out)
    return _equal_in_memory(a, b, equal_nan, bitwise, out)


_equal_in_memory = untraced(equality.equal)
