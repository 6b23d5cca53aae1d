"""Which way a call goes. Dynamo traces this file."""

import sys
from collections.abc import Callable
from typing import Any

from tritensor._arrays import kinds


def is_followed(value: Any) -> bool:
    """Whether autograd, a tracer or a tensor subclass may need to see a call on this argument."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if torch.compiler.is_dynamo_compiling():
        return True
    if isinstance(value, torch.Tensor):
        return kinds.torch_internals().is_followed(value)  # type: ignore[no-any-return]
    return isinstance(value, torch.fx.Proxy) or kinds.torch_internals().dynamo_is_watching()


def are_tensors(x: Any, out: Any) -> bool:
    """An operator gives a torch tensor and writes only to one."""
    return kinds.is_torch(x) and (out is None or kinds.is_torch(out))


def is_proxy(value: Any) -> bool:
    """A placeholder of `torch.fx`, which has no shape or dtype to check."""
    return isinstance(value, sys.modules["torch"].fx.Proxy)


def record(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Puts the public call itself into the graph of the proxy among its arguments."""
    proxy = next(filter(is_proxy, (*args, *kwargs.values())))
    return proxy.tracer.create_proxy("call_function", function, args, kwargs)
