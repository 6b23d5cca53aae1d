"""Which way a call goes. Dynamo traces this file."""

import sys
from typing import Any

from tritensor._arrays import kinds


def needs_operators(value: Any) -> bool:
    """Whether autograd, a tracer or a tensor subclass must see a call on this argument."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return False
    return torch.compiler.is_dynamo_compiling() or bool(kinds.torch_tensors().is_followed(value))


def are_tensors(x: Any, out: Any) -> bool:
    """An operator gives a torch tensor and writes only to one."""
    return kinds.is_torch(x) and (out is None or kinds.is_torch(out))
