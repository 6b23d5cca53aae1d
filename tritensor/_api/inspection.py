"""Seeing the Triton path with no GPU: `interpret` and `explain`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tritensor._api.comparing import equal
from tritensor._api.moves import contiguous, copy, flip, flip_
from tritensor._api.routing import is_followed
from tritensor._arrays import kinds
from tritensor._arrays.devices import has_gpu
from tritensor._comparing.compare import compare
from tritensor._comparing.fingerprint import fingerprint
from tritensor._executors.selection import using
from tritensor._optional import require

if TYPE_CHECKING:
    from tritensor._triton.report import Report

_EXPLAINED = (flip, flip_, copy, contiguous, equal, compare, fingerprint)


@contextmanager
def interpret() -> Iterator[None]:
    """In this block and this thread, host arrays go through the Triton kernels, with every access checked."""
    require("triton")
    from tritensor._triton.interpreter import InterpreterExecutor

    with using(InterpreterExecutor()):
        yield


def explain(function: Callable[..., Any], /, *args: Any, target: str | None = None, **kwargs: Any) -> "Report":
    """What a GPU would launch for `function(*args, **kwargs)`, compiled for `target`. It moves no data.

    The default target is the GPU present, else "sm_90".
    """
    if not any(function is known for known in _EXPLAINED):
        names = ", ".join(f"tt.{known.__name__}" for known in _EXPLAINED)
        raise TypeError(f"cannot explain {function!r}; pass one of {names}, then its arguments")
    require("triton")
    from tritensor._triton import internals, report, targets

    if target is None and has_gpu():
        driver = internals.active_driver()
        recorder = report.Recorder(driver.get_current_target(), driver.get_current_device())
    else:
        recorder = report.Recorder(targets.named_target(targets.DEFAULT_TARGET if target is None else target))
    with using(recorder, recorder):
        function(*map(_in_memory, args), **{name: _in_memory(value) for name, value in kwargs.items()})
    return recorder.report


def _in_memory(argument: Any) -> Any:
    """An operator would hide the launches, and no gradient is at stake here."""
    if kinds.is_torch(argument) and is_followed(argument):
        argument = argument.detach()
        kinds.describe(argument)
    return argument
