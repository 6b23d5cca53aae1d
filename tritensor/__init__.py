"""Flip, restride and compare tensors at the speed of a plain copy: Triton on GPUs, NumPy on the host."""

from tritensor._ops.equality import equal
from tritensor._ops.inspection import explain, interpret
from tritensor._ops.moves import contiguous, copy, flip
from tritensor._ops.tensor import Tensor, empty, empty_like, wrap

__version__ = "0.1.0"

__all__ = ["Tensor", "contiguous", "copy", "empty", "empty_like", "equal", "explain", "flip", "interpret", "wrap"]
