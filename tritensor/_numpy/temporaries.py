"""Temporaries that each thread keeps from one block to the next.

When several are freed together, glibc hands their pages back to the system. Faulting them in again for every block
takes five times as long as the arithmetic.
"""

import threading
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from tritensor._layout.layout import Ints
from tritensor._numpy.blocks import Array

_kept = threading.local()


def temporary(purpose: str, shape: Ints, dtype: DTypeLike) -> Array:
    """Uninitialised, and valid until this thread next asks for the same purpose. It should be of a block's size."""
    size = prod(shape) * np.dtype(dtype).itemsize
    memory = getattr(_kept, purpose, None)
    if memory is None or memory.size < size:
        setattr(_kept, purpose, memory := np.empty(size, np.uint8))
    return np.ndarray(shape, dtype, memory)
