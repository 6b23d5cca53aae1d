"""`compare_state` and `assert_close`."""

import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np

from tritensor._arrays import kinds
from tritensor._arrays.operand import Operand
from tritensor._arrays.untraced import untraced
from tritensor._comparing.compare import Pair, as_tolerance, compare_pairs
from tritensor._comparing.reports import StateComparison, described
from tritensor._comparing.states import leaves_of, naming
from tritensor._plan.elements import Element

# rtol and atol, given the dtypes of two leaves.
Tolerances = Callable[[Element, Element], tuple[float, float]]

# Those of torch.testing, for each half of a complex number too. Any other dtype must match exactly.
_DEFAULTS = {"float16": (1e-3, 1e-5), "bfloat16": (1.6e-2, 1e-5), "float32": (1.3e-6, 1e-5), "float64": (1e-7, 1e-7)}


@untraced
def compare_state(
    actual: object,
    expected: object,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    equal_nan: bool = False,
    check_dtype: bool = True,
) -> StateComparison:
    """As `compare`, for each leaf of two states, such as a model's or an optimizer's `state_dict()`, on any devices.

    >>> import numpy as np, tritensor as tt
    >>> report = tt.compare_state({"w": np.ones(3), "step": 7}, {"w": np.ones(3), "step": 8, "lr": 0.1})
    >>> report.differences, report.missing
    ({'step': 'values'}, ['lr'])
    """
    return _compare_state(actual, expected, fixed_tolerances(rtol, atol), equal_nan, check_dtype)


@untraced
def assert_close(
    actual: object,
    expected: object,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_dtype: bool = True,
) -> None:
    """Raises an AssertionError that says what differs between two arrays or two states.

    The default tolerances are those of `torch.testing` for each leaf's dtype.

    >>> import numpy as np, tritensor as tt
    >>> tt.assert_close(np.float32([1.0, 2.000001]), np.float32([1.0, 2.0]))
    """
    __tracebackhide__ = True
    if (rtol is None) != (atol is None):
        raise ValueError(f"rtol is {rtol!r} and atol is {atol!r}; as in torch.testing, give both or neither")
    tolerances = default_tolerances if rtol is None else fixed_tolerances(rtol, atol)
    report = _compare_state(actual, expected, tolerances, equal_nan, check_dtype)
    if not report:
        raise AssertionError(str(report))


def fixed_tolerances(rtol: Any, atol: Any) -> Tolerances:
    both = as_tolerance("rtol", rtol), as_tolerance("atol", atol)
    return lambda actual, expected: both


def default_tolerances(actual: Element, expected: Element) -> tuple[float, float]:
    rtols, atols = zip(*(_DEFAULTS.get(side.part.name, (0.0, 0.0)) for side in (actual, expected)), strict=True)
    return max(rtols), max(atols)


def _compare_state(
    actual: Any, expected: Any, tolerances: Tolerances, equal_nan: bool, check_dtype: bool
) -> StateComparison:
    ours, theirs = _described(actual), _described(expected)
    shared = [name for name in theirs if name in ours]
    found: dict[str, tuple[str, str]] = {}
    pairs = {}
    for name in shared:
        (first, one), (second, other) = ours[name], theirs[name]
        if one is None or other is None:
            if one is not None or other is not None or first != second:
                found[name] = "values", _both(first, second)
        elif one.form.shape != other.form.shape:
            found[name] = "shape", f"{one.form.shape}, expected {other.form.shape}"
        elif check_dtype and one.form.element.name != other.form.element.name:
            found[name] = "dtype", f"{one.form.element.name}, expected {other.form.element.name}"
        else:
            pairs[name] = Pair(one, other, *tolerances(one.form.element, other.form.element), bool(equal_nan))

    comparisons = dict(zip(pairs, compare_pairs(list(pairs.values())), strict=True))
    for name, comparison in comparisons.items():
        if not comparison:
            sides, pair = (ours[name][0], theirs[name][0]), pairs[name]
            detail = described(comparison, pair.atol) if any(map(kinds.is_array, sides)) else _both(*sides)
            found[name] = "values", detail + f" (rtol {pair.rtol:g}, atol {pair.atol:g})" * bool(pair.rtol or pair.atol)
    return StateComparison(
        differences={name: found[name][0] for name in shared if name in found},
        missing=[name for name in theirs if name not in ours],
        unexpected=[name for name in ours if name not in theirs],
        comparisons=comparisons,
        _details={name: detail for name, (_, detail) in found.items()},
        _leaves=len(ours | theirs),
    )


def _described(state: Any) -> dict[str, tuple[Any, Operand | None]]:
    """Each leaf, beside its operand if it is an array or a number that one can hold."""
    found = {}
    for name, leaf in leaves_of(state).items():
        is_number = isinstance(leaf, float | complex) or (isinstance(leaf, int) and -(2**63) <= leaf < 2**63)
        array = np.asarray(leaf) if is_number else leaf
        with naming(name):
            found[name] = leaf, kinds.describe(array, allow_recorded=True) if kinds.is_array(array) else None
    return found


def _both(actual: Any, expected: Any) -> str:
    shown = (
        f"an array of shape {tuple(x.shape)}" if kinds.is_array(x) else reprlib.repr(x) for x in (actual, expected)
    )
    return ", expected ".join(shown)
