"""The rules for `scale`, `bias` and `samples`. They need no memory, so they serve traced tensors too."""

from numbers import Complex, Real
from typing import Any, NamedTuple

import numpy as np

from tritensor._arrays import kinds
from tritensor._layout.layout import Ints
from tritensor._ops.writing import check_same_device
from tritensor._plan.elements import FLOAT32, Element


class Facts(NamedTuple):
    shape: Ints
    element: Element
    device: str


def as_number(name: str, term: Any) -> float:
    if isinstance(term, Real) or (isinstance(term, np.generic) and np.can_cast(term.dtype, np.float64)):
        try:
            return float(term)
        except OverflowError:
            raise ValueError(f"{name} is beyond the range of float64; pass math.inf if that is meant") from None
    if isinstance(term, Complex):
        raise TypeError(f"{name} {term!r} is complex; scale and bias must be real")
    raise TypeError(f"{name} must be a number or an array, not {type(term).__name__}; convert it with np.asarray")


def as_samples(samples: Any) -> Any:
    if not kinds.is_array(samples):
        raise TypeError(f"samples must be a bool array, not {type(samples).__name__}; use torch.tensor or np.asarray")
    return samples


def default_with_terms(x: Element) -> Element:
    return x.plain if x.has_nan else FLOAT32


def check_real(x: Element, result: Element) -> None:
    for element in (x, result):
        if element.kind == "complex":
            raise TypeError(f"scale and bias do not apply to {element.name}; use a real dtype")


def check_term(name: str, term: Facts, result: Facts) -> None:
    if term.element.kind == "complex":
        raise TypeError(f"{name} has dtype {term.element.name}; scale and bias must be real")
    check_same_device(result.device, term.device)
    check_broadcasts(name, term.shape, result.shape)


def check_broadcasts(name: str, shape: Ints, result: Ints) -> None:
    added = len(result) - len(shape)
    # With `|` and not `or`, a size that depends on data need not be decided.
    if added < 0 or not all((size == 1) | (size == result[added + dim]) for dim, size in enumerate(shape)):
        raise ValueError(
            f"{name} of shape {shape} does not broadcast to the result's {result}; "
            "dims line up from the last, so add dims of size 1 after a channel dim"
        )


def check_samples(samples: Facts, x: Facts, dims: Ints) -> None:
    """The `dims` count from the front."""
    if samples.element.name != "bool":
        raise TypeError(f"samples has dtype {samples.element.name}; pass a bool array, such as torch.rand(n) < 0.5")
    if not x.shape or samples.shape != x.shape[:1]:
        raise ValueError(f"samples has shape {samples.shape}; pass one bool for each index on dim 0 of shape {x.shape}")
    if 0 in dims:
        raise ValueError(f"dims {dims} hold 0, which samples chooses along; flip that dim in a call of its own")
    check_same_device(x.device, samples.device)
