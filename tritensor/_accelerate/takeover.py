"""The kernels that stand in front of torch's while any run of `accelerate` is in force."""

import threading
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from tritensor._accelerate.calls import CALLS
from tritensor._accelerate.choices import Choice, choose, is_worth_a_look
from tritensor._accelerate.overrides import Kernel, Override
from tritensor._arrays import devices, torch_internals
from tritensor._moves.route import direct


@dataclass(eq=False)
class Run:
    device: torch.device  # with no index, every device of its type
    min_bytes: int
    taken: Counter[str] = field(default_factory=Counter)
    # Patterns on which tritensor has failed. Each further try could cost seconds of compiling.
    failed: set[str | None] = field(default_factory=set)

    def wants(self, choice: Choice) -> bool:
        if choice.pattern and choice.pattern in self.failed:
            return False
        return choice.traffic >= self.min_bytes and self.device.index in (None, choice.gpu)


_lock = threading.RLock()
# By type of device. Runs share one set of kernels, so nesting them adds no cost to a call.
_runs: dict[str, list[Run]] = {"cpu": [], "cuda": []}
_overrides: dict[str, Override] = {}


def start(run: Run) -> None:
    kind = run.device.type
    with _lock:
        if not _runs[kind]:
            _overrides[kind] = Override({op: partial(_kernel, op, kind) for op in CALLS}, [kind.upper()])
        _runs[kind] = sorted([*_runs[kind], run], key=lambda each: each.min_bytes)


def stop(run: Run) -> None:
    kind = run.device.type
    with _lock:
        _runs[kind] = [each for each in _runs[kind] if each is not run]
        if not _runs[kind] and kind in _overrides:
            _overrides.pop(kind).stop()


def _kernel(op: str, kind: str, torchs_own: Kernel) -> Kernel:
    def kernel(keys: Any, *arguments: Any) -> Any:
        runs, pattern, failure = _runs[kind], None, None
        if not (runs and is_worth_a_look(op, arguments, runs[0].min_bytes)):
            return torchs_own(keys, *arguments)
        try:
            with torch_internals.no_torch_functions():
                choice = choose(op, arguments, runs[0].min_bytes)
                pattern = choice.pattern
                if not choice.why_not and (runs := [run for run in runs if run.wants(choice)]):
                    return _take(op, arguments, runs)
        except devices.DuringCapture:
            pass
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        # No input was written to, so torch can start again. If it fails too, as when memory has run out, the fault was
        # not ours, and its error is the one to see.
        result = torchs_own(keys, *arguments)
        if failure:
            _note_failure(runs, op, pattern, failure)
        return result

    return kernel


def _take(op: str, arguments: tuple[Any, ...], runs: list[Run]) -> object:
    if op == "equal":
        # Reading an answer back would break a capture, and that error is torch's to raise.
        devices.check_not_capturing()
    token = devices.has_fallback.set(True)
    try:
        with direct():
            result = CALLS[op](*arguments)
    finally:
        devices.has_fallback.reset(token)
    for run in runs:
        run.taken[op] += 1
    return result


def _note_failure(runs: list[Run], op: str, pattern: str | None, failure: str) -> None:
    is_first = any(not run.failed for run in runs)
    for run in runs:
        run.failed.add(pattern)
    if is_first:
        # Past this function and the kernel, to the line that called torch.
        warnings.warn(f"tritensor failed on a call of {op}, and leaves such calls to torch: {failure}", stacklevel=4)
