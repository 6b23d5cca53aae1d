"""The dtypes, under their names, as NumPy knows them and as torch does."""

import sys
from contextlib import suppress
from typing import Any

import ml_dtypes
import numpy as np

from tritensor._arrays.untraced import constant_when_traced
from tritensor._plan.elements import ELEMENTS, Element

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in ELEMENTS}
_FOREIGN = "foreign"


def as_element(dtype: object) -> Element:
    name = _name_of(dtype)
    if name == _FOREIGN:
        raise ValueError(f"dtype {dtype!r} has foreign byte order, which tritensor reads but never gives")
    if name not in ELEMENTS:
        raise TypeError(f"unsupported dtype {dtype!r}; use one of {', '.join(ELEMENTS)}")
    return ELEMENTS[name]


@constant_when_traced
def _name_of(dtype: object) -> str:
    torch = sys.modules.get("torch")
    if isinstance(dtype, str) or (torch is not None and isinstance(dtype, torch.dtype)):
        return str(dtype).removeprefix("torch.")
    with suppress(TypeError):
        if isinstance(dtype, type | np.dtype):
            return np.dtype(dtype).name if np.dtype(dtype).isnative else _FOREIGN
    return ""
