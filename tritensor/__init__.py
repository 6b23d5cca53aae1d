"""Flip, restride and compare tensors at the speed of a plain copy: Triton on GPUs, NumPy on the host."""

import sys as _sys

from tritensor import distributed
from tritensor._api.comparing import equal
from tritensor._api.inspection import explain, interpret
from tritensor._api.moves import contiguous, copy, flip, flip_
from tritensor._comparing.compare import compare
from tritensor._comparing.fingerprint import fingerprint
from tritensor._comparing.reports import Comparison, StateComparison
from tritensor._comparing.state_comparison import assert_close, compare_state
from tritensor._ops.tensor import Tensor, empty, empty_like, wrap

# Otherwise the first call that needs the operators registers them.
if _sys.modules.get("torch"):
    import tritensor._torch.calls as _calls  # noqa: F401

__version__ = "0.1.0"

__all__ = [
    "Comparison",
    "StateComparison",
    "Tensor",
    "assert_close",
    "compare",
    "compare_state",
    "contiguous",
    "copy",
    "distributed",
    "empty",
    "empty_like",
    "equal",
    "explain",
    "fingerprint",
    "flip",
    "flip_",
    "interpret",
    "wrap",
]
