"""The kernels that stand in front of torch's while any run of `accelerate` is in force."""

import threading
import warnings
from functools import partial
from inspect import currentframe
from itertools import takewhile
from time import perf_counter
from traceback import walk_stack
from typing import Any

from tritensor._accelerate.calls import CALLS, REFUSALS
from tritensor._accelerate.choices import Eligible, choose
from tritensor._accelerate.kinds import KEYS, Key
from tritensor._accelerate.overrides import Kernel, Override
from tritensor._accelerate.race import OURS, TORCH
from tritensor._accelerate.run import Bid, Run
from tritensor._accelerate.stopwatch import stopwatch_for
from tritensor._arrays import devices, torch_internals
from tritensor._moves.route import direct


class _Thread(threading.local):
    # torch's cat and roll call its other kernels. Those calls are part of its side, and are not raced again.
    in_torchs_side = False
    has_compiled = False


class _Runs:
    """Those of one type of device. They share one set of kernels, so nesting them adds little to a call."""

    def __init__(self) -> None:
        # The first that has not lost a call's kind decides the call. Those with no race lose none, so they lead.
        self.in_order: list[Run] = []
        self.min_bytes = 0
        self.override: Override | None = None

    def replace(self, runs: list[Run]) -> None:
        self.in_order = sorted(runs, key=lambda run: run.races)
        self.min_bytes = min((run.min_bytes for run in runs), default=0)


_lock = threading.RLock()
_thread = _Thread()
_runs = {"cpu": _Runs(), "cuda": _Runs()}


def start(run: Run) -> None:
    with _lock:
        runs = _runs[run.device.type]
        runs.replace([*runs.in_order, run])
        runs.override = runs.override or Override(
            {op: partial(_kernel, op, runs) for op in CALLS}, [run.device.type.upper()]
        )


def stop(run: Run, *, even_if_shared: bool = False) -> None:
    with _lock:
        runs = _runs[run.device.type]
        runs.replace([each for each in runs.in_order if each is not run])
        if runs.override and not runs.in_order:
            runs.override.stop(even_if_shared=even_if_shared)
            runs.override = None


def _kernel(op: str, shared: _Runs, torchs_own: Kernel) -> Kernel:
    key_of = KEYS[op]

    def torchs_side(keys: Any, *arguments: Any) -> Any:
        _thread.in_torchs_side = True
        try:
            return torchs_own(keys, *arguments)
        finally:
            _thread.in_torchs_side = False

    # A copy calls none of the others.
    for_torch = torchs_own if op == "copy_" else torchs_side

    def kernel(keys: Any, *arguments: Any) -> Any:
        runs = shared.in_order
        if not runs or _thread.in_torchs_side:
            return torchs_own(keys, *arguments)
        key = key_of(shared.min_bytes, *arguments)
        if isinstance(key, str):
            return leave(key, runs, keys, arguments)
        # A kind that torch has won needs no closer look.
        if len(runs) == 1 and (kind := runs[0].kinds.get(key)) and kind.keeper is TORCH:
            kind.calls += 1
            return for_torch(keys, *arguments)
        with torch_internals.no_torch_functions():
            call = choose(op, arguments)
            bids = [] if isinstance(call, str) else _bids(runs, key, call, arguments)
        if isinstance(call, str):
            return leave(call, runs, keys, arguments)
        for bid in bids:
            if bid.kind.keeper is OURS:
                return _take(call, arguments, bids, partial(for_torch, keys))
            if bid.kind.keeper is None:
                return _race(bid, call, arguments, bids, partial(for_torch, keys))
        return (for_torch if bids else torchs_own)(keys, *arguments)

    def leave(reason: str, runs: list[Run], keys: Any, arguments: tuple[Any, ...]) -> Any:
        for run in runs:
            run.left[reason] += 1
        return torchs_own(keys, *arguments)

    return kernel


def _bids(runs: list[Run], key: Key, call: Eligible, arguments: tuple[Any, ...]) -> list[Bid]:
    bids = []
    for run in runs:
        reason = run.why_not(call)
        if not reason and (bid := run.bid_for(key, call.op, arguments)):
            bid.kind.calls += 1
            bids.append(bid)
        else:
            run.left[reason or "of a new kind, where there are too many"] += 1
    return bids


def _race(bid: Bid, call: Eligible, arguments: tuple[Any, ...], bids: list[Bid], for_torch: Kernel) -> Any:
    """Makes the call once, on the side whose turn it is."""
    kind = bid.kind
    if devices.is_capturing():
        return for_torch(*arguments)
    kind.read_times()
    side = kind.keeper or kind.race.next_side()
    make = partial(_take, call, arguments, bids, for_torch) if side is OURS else partial(for_torch, *arguments)
    if kind.keeper or side is None:
        return make()
    watch, _thread.has_compiled = stopwatch_for(call.gpu), False
    watch.start()
    result = make()
    watch.stop()
    bid.run.timed_calls += 1
    if not (_thread.has_compiled or kind.failure):
        kind.race.note(side, call.tensors, call.traffic, watch)
    return result


def _take(call: Eligible, arguments: tuple[Any, ...], bids: list[Bid], for_torch: Kernel) -> Any:
    _thread.has_compiled = False
    token, began = devices.before_compiling.set(_before_compiling), perf_counter()
    try:
        if call.op == "equal":
            # Reading an answer back would break a capture, and that error is torch's to raise.
            devices.check_not_capturing()
        with torch_internals.no_torch_functions(), direct():
            result = CALLS[call.op](*arguments)
    except devices.DuringCapture:
        failure = None
    except Exception as error:
        # Not the error itself, whose frames would keep their tensors' memory from torch.
        failure = f"{type(error).__name__}: {error}", isinstance(error, REFUSALS)
    else:
        for run, kind in bids:
            run.taken[call.op] += 1
            kind.our_traffic += call.traffic
            if _thread.has_compiled:
                run.compiling_seconds += perf_counter() - began
        return result
    finally:
        devices.before_compiling.reset(token)
    # No input was written to, so torch can start again. If it fails too, as when memory has run out, the fault was not
    # ours, and its error is the one to see.
    result = for_torch(*arguments)
    if failure:
        _give_up(call.op, bids, *failure)
    return result


def _before_compiling() -> None:
    devices.check_not_capturing()
    _thread.has_compiled = True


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
