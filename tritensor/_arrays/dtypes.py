"""The dtypes, under their names, as NumPy knows them and as torch does."""

import sys
from contextlib import suppress
from typing import Any

import ml_dtypes
import numpy as np

from tritensor._plan.elements import ELEMENTS, Element

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in ELEMENTS}

# Every spelling met so far. There are only so many, so this needs no bound.
_known: dict[Any, Element] = {**ELEMENTS, **{dtype: ELEMENTS[name] for name, dtype in NUMPY_DTYPES.items()}}


def as_element(dtype: Any) -> Element:
    try:
        return _known[dtype]
    except (KeyError, TypeError):
        element = _known[dtype] = _look_up(dtype)
        return element


def _look_up(dtype: Any) -> Element:
    torch = sys.modules.get("torch")
    name = None
    if torch is not None and isinstance(dtype, torch.dtype):
        name = str(dtype).removeprefix("torch.")
    elif isinstance(dtype, type | np.dtype):
        with suppress(TypeError):
            name = np.dtype(dtype).name
        if name in ELEMENTS and not np.dtype(dtype).isnative:
            raise ValueError(f"dtype {np.dtype(dtype).str!r} has foreign byte order; convert with .astype({name!r})")
    if name not in ELEMENTS:
        raise TypeError(f"unsupported dtype {dtype!r}; use one of {', '.join(ELEMENTS)}")
    return ELEMENTS[name]
