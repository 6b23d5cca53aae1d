"""Putting Python functions in front of torch's own kernels. `accelerate` and `record` can both be on at once.

Only the ops that are named pay anything. A dispatch mode would tax every op, and change the paths that torch takes.
"""

import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from tritensor._arrays import torch_internals

# Takes the dispatcher's key set, and then the op's own arguments.
Kernel = Callable[..., Any]
# Given the kernel that it stands in front of, makes the one to call in its place.
Wrapper = Callable[[Kernel], Kernel]

# The dispatch key just above every device's kernel. "Meta" itself must not be overridden: torch's kernels there are
# Python too, and it keeps one Python function for each op and key, so fake tensors would get ours for good.
ANY_DEVICE = "BackendSelect"

_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_HOST = torch.device("cpu")

_lock = threading.RLock()
_active: list["Override"] = []
_libraries: list[torch.library.Library] = []


class Override:
    """In force for every thread from now until `stop`. Several may be stopped in any order.

    `wrappers` goes by ATen's names, such as "flip" or "cat.out", and `keys` are dispatch keys, such as "CUDA". A later
    override stands in front of an earlier one.
    """

    def __init__(self, wrappers: Mapping[str, Wrapper], keys: Iterable[str]) -> None:
        self.wrappers, self.keys = dict(wrappers), tuple(keys)
        with _lock:
            _active.append(self)
            _register()

    def stop(self) -> None:
        with _lock:
            if self in _active:
                _active.remove(self)
                _register()


def torch_kernel(name: str, key: str) -> Kernel:
    """The kernel that is registered now."""
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    call: Kernel = (
        torch_internals.to_device_kernel(op) if key == ANY_DEVICE else torch.library.get_kernel(op, key).call_boxed
    )
    if name != "copy_":
        return call
    if key != ANY_DEVICE:
        # A copy to the host waits for the GPU, and a data loader's threads must not wait with it.
        call = torch_internals.composite_kernel(op, key) or call

    def copy_(keys: Any, target: torch.Tensor, source: Any, *rest: Any) -> Any:
        if not isinstance(source, torch.Tensor):
            # torch wraps a number in a 0-d tensor, which reaches Python as the number again.
            dtype = torch.uint64 if type(source) is int and source >= 2**63 else _NUMBER_DTYPES[type(source)]
            source = torch.scalar_tensor(source, dtype=dtype, device=_HOST)
        return call(keys, target, source, *rest)

    return copy_


def _register() -> None:
    """Gives torch its own kernels back, and then wraps them in every override that is in force."""
    while _libraries:
        torch_internals.unregister(_libraries.pop())
    kernels: dict[tuple[str, str], Kernel] = {}
    for override in _active:
        for key in override.keys:
            for name, wrap in override.wrappers.items():
                if torch_internals.has_kernel(name, key):
                    kernels[name, key] = wrap(kernels.get((name, key)) or torch_kernel(name, key))
    if kernels:
        _libraries.append(torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for (name, key), kernel in kernels.items():
            torch_internals.hide_from_dynamo(kernel)
            _libraries[0].impl(name, kernel, key, with_keyset=True, allow_override=True)
