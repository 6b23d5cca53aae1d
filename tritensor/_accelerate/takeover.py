"""The kernels that stand in front of torch's while any run of `accelerate` is in force."""

import threading
import warnings
from functools import lru_cache, partial
from inspect import currentframe
from itertools import takewhile
from threading import get_ident
from time import perf_counter
from traceback import walk_stack
from typing import Any

from tritensor._accelerate import overrides
from tritensor._accelerate.calls import CALLS, REFUSALS
from tritensor._accelerate.choices import NOT_PLAIN, Eligible, choose
from tritensor._accelerate.kinds import KEYS, Arguments, Key, Kind
from tritensor._accelerate.overrides import Kernel, Override, with_numbers_wrapped
from tritensor._accelerate.race import OURS, TORCH
from tritensor._accelerate.run import Run
from tritensor._accelerate.stopwatch import stopwatch_for
from tritensor._arrays import devices, torch_internals

# A run that would have a call, and the kind that it counts the call under.
Bid = tuple[Run, Kind]


class _Thread(threading.local):
    # torch's cat and roll call its other kernels. Those calls are part of its side, and are not raced again.
    in_torchs_side = False
    compiling_since: float | None = None  # in the call that is being taken


_thread = _Thread()


class _Device:
    """The runs of one type of device. They share one set of kernels, so nesting them adds little to a call."""

    def __init__(self, key: str) -> None:
        # The first that has not lost a call's kind decides the call. Those with no race lose none, so they lead.
        self.runs: list[Run] = []
        self.min_bytes = 0
        # A run's kinds, where it is the only one. Most calls then need one look-up.
        self.only_kinds: dict[Key, Kind] = {}
        self.overrides = [Override(op, key, partial(_kernel, self)) for op in CALLS]

    def set_runs(self, runs: list[Run]) -> None:
        self.only_kinds = runs[0].kinds if len(runs) == 1 else {}
        self.min_bytes = min((run.min_bytes for run in runs), default=0)
        self.runs = sorted(runs, key=lambda run: run.races)


def start(run: Run) -> None:
    with overrides.lock:
        device = _device(run.device.type)
        device.set_runs([*device.runs, run])
        for override in device.overrides:
            override.put_in()


def stop(run: Run, *, even_if_shared: bool = False) -> None:
    with overrides.lock:
        device = _device(run.device.type)
        device.set_runs([each for each in device.runs if each is not run])
        if not device.runs:
            for override in device.overrides:
                override.take_out(even_if_shared=even_if_shared)


@lru_cache(2)
def _device(device_type: str) -> _Device:
    return _Device(device_type.upper())


def _kernel(device: _Device, override: Override) -> Kernel:
    op, key_of = override.name, KEYS[override.name]

    def torchs_side(arguments: Arguments) -> Any:
        _thread.in_torchs_side = True
        try:
            return override.below(*arguments)
        finally:
            _thread.in_torchs_side = False

    def kernel(*arguments: Any) -> Any:
        override.callers.add(get_ident())
        runs = device.runs
        if not runs or _thread.in_torchs_side:
            return override.below(*with_numbers_wrapped(op, arguments))
        key = key_of(op, arguments, device.min_bytes)
        kind = device.only_kinds.get(key)  # type: ignore[arg-type]
        if kind and kind.keeper is TORCH:
            kind.calls += 1
            # A copy calls none of the others.
            return override.below(*arguments) if op == "copy_" else torchs_side(arguments)
        call = key if isinstance(key, str) else choose(op, arguments)
        if isinstance(call, str):
            for run in runs:
                run.left[call] += 1
            return override.below(*(with_numbers_wrapped(op, arguments) if call is NOT_PLAIN else arguments))
        if kind and kind.keeper is OURS and not runs[0].why_not(call):
            kind.calls += 1
            return _take(call, arguments, [(runs[0], kind)], torchs_side)
        bids = _bids(runs, key, call, arguments)  # type: ignore[arg-type]
        for run, kind in bids:
            if kind.keeper is OURS:
                return _take(call, arguments, bids, torchs_side)
            if kind.keeper is None:
                return _race(run, kind, call, arguments, bids, torchs_side)
        return torchs_side(arguments) if bids else override.below(*arguments)

    return kernel


def _bids(runs: list[Run], key: Key, call: Eligible, arguments: Arguments) -> list[Bid]:
    bids = []
    for run in runs:
        reason = run.why_not(call)
        if not reason and (kind := run.kind_for(key, call.op, arguments)):
            kind.calls += 1
            bids.append((run, kind))
        else:
            run.left[reason or "of a new kind, where there are too many"] += 1
    return bids


def _race(run: Run, kind: Kind, call: Eligible, arguments: Arguments, bids: list[Bid], torchs_side: Kernel) -> Any:
    """Makes the call once, on the side whose turn it is."""
    if devices.is_capturing():
        return torchs_side(arguments)
    kind.read_times()
    side = kind.keeper or kind.race.next_side()
    make = partial(_take, call, arguments, bids, torchs_side) if side is OURS else partial(torchs_side, arguments)
    if kind.keeper or side is None:
        return make()
    watch, compiled_before = stopwatch_for(call.gpu), run.compiling_calls
    watch.start()
    result = make()
    watch.stop()
    run.timed_calls += 1
    if run.compiling_calls == compiled_before and not kind.failure:
        kind.race.note(side, call.tensors, call.traffic, watch)
    return result


def _take(call: Eligible, arguments: Arguments, bids: list[Bid], torchs_side: Kernel) -> Any:
    try:
        if call.op == "equal":
            # Reading an answer back would break a capture, and that error is torch's to raise.
            devices.check_not_capturing()
        result = torch_internals.call_in_kernel(CALLS[call.op], arguments)
    except devices.DuringCapture:
        failure = None
    except Exception as error:
        # Not the error itself, whose frames would keep their tensors' memory from torch.
        failure = f"{type(error).__name__}: {error}", isinstance(error, REFUSALS)
    else:
        for run, kind in bids:
            run.taken[call.op] += 1
            kind.our_traffic += call.traffic
        return result
    finally:
        if _thread.compiling_since is not None:
            _count_compiling(bids, perf_counter() - _thread.compiling_since)
    # No input was written to, so torch can start again. If it fails too, as when memory has run out, the fault was not
    # ours, and its error is the one to see.
    result = torchs_side(arguments)
    if failure:
        _give_up(call.op, bids, *failure)
    return result


def _before_compiling() -> None:
    """Of a call that is being taken, which torch could make in our place."""
    if torch_internals.thread.in_kernel:
        devices.check_not_capturing()
        if _thread.compiling_since is None:
            _thread.compiling_since = perf_counter()


devices.before_compiling.append(_before_compiling)


def _count_compiling(bids: list[Bid], seconds: float) -> None:
    _thread.compiling_since = None
    for run, _ in bids:
        run.compiling_calls += 1
        run.compiling_seconds += seconds


def _give_up(op: str, bids: list[Bid], failure: str, is_a_refusal: bool) -> None:
    """For the whole kind, since each further try could cost seconds of compiling."""
    warns = not is_a_refusal and not all(run.has_warned for run, _ in bids)
    for run, kind in bids:
        kind.keeper, kind.failure = TORCH, failure.partition("\n")[0]
        run.has_warned |= warns
    if warns:
        own_frames = takewhile(
            lambda step: step[0].f_globals.get("__package__") == __package__, walk_stack(currentframe())
        )
        message = f"tritensor failed on a call of {op}, and leaves such calls to torch: {failure}"
        warnings.warn(message, stacklevel=len(list(own_frames)) + 1)
