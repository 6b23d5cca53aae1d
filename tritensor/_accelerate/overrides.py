"""Putting Python functions in front of torch's own kernels. `accelerate` and `record` can both be on at once.

Only the ops that are named pay anything. A dispatch mode would tax every op, and change the paths that torch takes.
"""

import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import cache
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
# A thread that has read our kernel from the dispatcher's table holds no reference to it while it waits for Python's
# lock. These handles keep the last kernels that were taken out alive for such a thread.
_retired: deque[object] = deque(maxlen=10_000)


class Override:
    """In force for every thread from now until `stop`. Several may be stopped in any order.

    `wrappers` goes by ATen's names, such as "flip" or "cat.out", and `keys` are dispatch keys, such as "CUDA". A later
    override stands in front of an earlier one.
    """

    def __init__(self, wrappers: Mapping[str, Wrapper], keys: Iterable[str]) -> None:
        with _lock:
            self._slots = [
                _slot(name, key) for key in keys for name in wrappers if torch_internals.has_kernel(name, key)
            ]
            for slot in self._slots:
                slot.add(self, wrappers[slot.name])

    def stop(self, *, even_if_shared: bool = False) -> None:
        """A kernel that another live thread has called stays in the table, and only passes calls on.

        torch rewrites an entry of its table in several stores and with no lock, so there is a slight chance that such
        a thread would read half of each. `even_if_shared` takes that chance.
        """
        with _lock:
            while self._slots:
                self._slots.pop().remove(self, even_if_shared)


class _Slot:
    """One op at one dispatch key. torch gets one function for it, however many overrides come and go."""

    def __init__(self, name: str, key: str) -> None:
        self.name, self._key, self._op = name, key, aten_op(name)
        self._wrappers: dict[Override, Wrapper] = {}
        self._callers: set[int] = set()
        self._library: torch.library.Library | None = None
        self._handle: object = None  # torch's, of `_enter`
        self._below: Kernel
        self._front: Kernel

    def add(self, override: Override, wrapper: Wrapper) -> None:
        self._wrappers[override] = wrapper
        if self._library:
            self._wrap()
        else:
            self._register()

    def remove(self, override: Override, even_if_shared: bool) -> None:
        del self._wrappers[override]
        self._wrap()
        self._callers &= sys._current_frames().keys() - {threading.get_ident()}
        # Another library that has put its kernel in front of ours calls ours, and would fail without it.
        in_front = repr(torch.library.get_kernel(self._op, self._key)) == repr(self._handle)
        if in_front and not self._wrappers and (even_if_shared or not self._callers):
            self._unregister()

    def _enter(self, keys: Any, *arguments: Any, **options: Any) -> Any:
        self._callers.add(threading.get_ident())
        front = self._front
        try:
            return front(keys, *arguments, **options)
        except RuntimeError as error:
            if not torch_internals.is_of_a_removed_kernel(error):
                raise
        # The kernel below was another library's, which has taken it out. Only the table knows what it hid.
        with _lock:
            if self._front is front:
                self._unregister()
                self._register()
        return self._front(keys, *arguments, **options)

    def _wrap(self) -> None:
        front = self._below
        for wrapper in self._wrappers.values():
            front = wrapper(front)
        self._front = front

    def _register(self) -> None:
        self._below = torch_kernel(self.name, self._key)
        self._wrap()
        self._library = torch.library.Library("aten", "IMPL")
        with ExitStack() as stack:
            # torch warns only once. Each change of the filters makes Python show the script's own warnings again.
            if self._handle is None or torch.is_warn_always_enabled():
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library.impl(self.name, self._enter, self._key, with_keyset=True, allow_override=True)
        self._handle = torch.library.get_kernel(self._op, self._key)

    def _unregister(self) -> None:
        if self._library:
            _retired.append(self._handle)
            torch_internals.unregister(self._library)
            self._library = None


_slot = cache(_Slot)
torch_internals.hide_from_dynamo(_Slot._enter)


def aten_op(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def torch_kernel(name: str, key: str) -> Kernel:
    """The kernel that is registered now."""
    op = aten_op(name)
    call: Kernel = (
        torch_internals.to_device_kernel(op) if key == ANY_DEVICE else torch.library.get_kernel(op, key).call_boxed
    )
    if name != "copy_":
        return call
    if key != ANY_DEVICE:
        # A copy to the host waits for the GPU, and a data loader's threads must not wait with it.
        call = torch_internals.composite_kernel(op, key) or call

    def copy_(keys: Any, target: torch.Tensor, source: Any, *rest: Any) -> Any:
        if type(source) in _NUMBER_DTYPES:
            # torch wraps a number in a 0-d tensor, which reaches Python as the number again.
            dtype = torch.uint64 if type(source) is int and source >= 2**63 else _NUMBER_DTYPES[type(source)]
            source = torch.scalar_tensor(source, dtype=dtype, device=_HOST)
        return call(keys, target, source, *rest)

    return copy_
