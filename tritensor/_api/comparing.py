"""`equal`, `compare`, `compare_state`, `assert_close` and `fingerprint`."""

from typing import Any, TypeVar, overload

import numpy as np

from tritensor._api.routing import are_tensors, is_followed, is_proxy, record
from tritensor._arrays import kinds
from tritensor._comparing import compare as comparison
from tritensor._comparing import equal as equality
from tritensor._comparing import fingerprint as fingerprints
from tritensor._comparing import state_comparison, states
from tritensor._comparing.reports import Comparison, StateComparison
from tritensor._layout.arguments import as_int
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


@untraced
def compare(actual: Any, expected: Any, *, rtol: float = 0.0, atol: float = 0.0, equal_nan: bool = False) -> Comparison:
    """How many elements differ, the first that does, and the largest errors, in one pass with no temporary.

    A pair is close if it is equal, or if both are finite and `|actual - expected| <= atol + rtol * |expected|`.
    """
    return comparison.compare(actual, expected, rtol, atol, equal_nan)


@untraced
def compare_state(
    actual: Any,
    expected: Any,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    equal_nan: bool = False,
    check_dtype: bool = True,
) -> StateComparison:
    """As `compare`, for each leaf of two states, such as a model's or an optimizer's `state_dict()`, on any devices."""
    tolerances = state_comparison.fixed_tolerances(rtol, atol)
    return state_comparison.compare_state(actual, expected, tolerances, equal_nan, check_dtype)


@untraced
def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_dtype: bool = True,
) -> None:
    """Raises an AssertionError that says what differs between two arrays or two states.

    The default tolerances are those of `torch.testing` for each leaf's dtype.
    """
    __tracebackhide__ = True
    if (rtol is None) != (atol is None):
        raise ValueError(f"rtol is {rtol!r} and atol is {atol!r}; as in torch.testing, give both or neither")
    tolerances = state_comparison.default_tolerances if rtol is None else state_comparison.fixed_tolerances(rtol, atol)
    report = state_comparison.compare_state(actual, expected, tolerances, equal_nan, check_dtype)
    if not report:
        raise AssertionError(str(report))


@untraced
def fingerprint(x: Any, *, version: int = 1) -> str:
    """A short string that depends on the dtypes, shapes, bits and order of an array or a state, and on nothing else.

    It finds accidents, and is no cryptographic hash. On a DTensor it is a collective.
    """
    if as_int(version, "version") != fingerprints.VERSION:
        raise ValueError(f"fingerprint version {version} is unknown; use {fingerprints.VERSION}, or upgrade tritensor")
    if not (states.is_nest(x) or kinds.is_array(x) or isinstance(x, np.generic)):
        raise TypeError(f"cannot fingerprint a {type(x).__name__}; pass an array, or a state such as .state_dict()")
    ends = states.ends_of(x)
    if any(map(kinds.is_dtensor, ends.values())):
        from tritensor._torch import collectives

        return fingerprints.as_text(collectives.whole_summaries(ends), states.is_nest(x))
    return fingerprints.as_text(fingerprints.summarise(states.as_leaves(ends)), states.is_nest(x))
