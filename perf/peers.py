"""What a user of another library would write for a case, with no pass that the case does not need."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tritensor as tt
from tritensor._optional import require
from tritensor.perf.cases import TOLERANCES, Case
from tritensor.perf.clocks import Call
from tritensor.perf.trials import Trial

# Each peer's title, and the library that it needs.
PEERS = {
    "copy": ("plain copy", "numpy"),
    "numpy": ("NumPy", "numpy"),
    "torch": ("eager torch", "torch"),
    "compile": ("torch.compile", "torch"),
    "assert_close": ("assert_close", "torch"),
    "cupy": ("CuPy", "cupy"),
}


def peer_call(name: str, trial: Trial) -> Call | None:
    """None where the peer has no such op."""
    case, library = trial.case, require(PEERS[name][1])
    if name == "copy":
        return trial.plain_copy()
    if (name == "assert_close" and case.op != "compare") or (case.op == "fingerprint" and name != "torch"):
        return None
    arrays = {"x": trial.source, "other": trial.expected, **trial.broadcast_options}
    if name in ("numpy", "cupy"):
        return _array_call(case, library, **{key: trial.as_array(x, library) for key, x in arrays.items()})
    function = _torch_function(case, library, name)
    if name == "compile":
        # Every case compiles the same code object, and after a few Dynamo would silently run it eagerly.
        library.compiler.reset()
        function = library.compile(function, dynamic=False, fullgraph=True)
    call = partial(function, **{key: tt.wrap(x).torch() for key, x in arrays.items()})
    # As with tritensor's own call, the answer must reach the host.
    return call if case.op in ("copy", "flip_") else lambda: _on_host(call())


def _on_host(answer: Any) -> Any:
    return answer.item() if hasattr(answer, "item") else answer


def _array_call(
    case: Case, library: Any, x: Any, other: Any, scale: Any = None, bias: Any = None, samples: Any = None
) -> Call:
    view = library.flip(x, case.flips)

    def copy() -> None:
        y = view if samples is None else library.where(samples, view, x)
        if scale is not None:
            y = y * scale
            y += bias
        library.copyto(library.empty_like(other), y, casting="unsafe")

    if case.op in ("copy", "flip_"):
        return copy if case.op == "copy" else lambda: library.copyto(x, view)
    compare = partial(library.allclose, **TOLERANCES) if case.op == "compare" else library.array_equal
    return lambda: bool(compare(view, other))


def _torch_function(case: Case, torch: Any, peer: str) -> Callable[..., Any]:
    dtype, memory_format = getattr(torch, case.out_dtype), getattr(torch, case.out_format, None)
    if not isinstance(memory_format, torch.memory_format):
        memory_format = getattr(torch, f"{case.out_format}_format")

    def copy(x: Any, other: Any, scale: Any = None, bias: Any = None, samples: Any = None) -> Any:
        y = x.flip(case.flips) if case.flips else x
        y = y if samples is None else torch.where(samples, y, x)
        y = y if scale is None else (y * scale).add_(bias)
        y = y.to(dtype, memory_format=memory_format, copy=y is x)
        return y if case.out_format == "preserve" else y.contiguous(memory_format=memory_format)

    def reduce(x: Any, other: Any) -> Any:
        x = x.flip(case.flips) if case.flips else x
        if case.op == "fingerprint":
            return torch.hash_tensor(x)
        if peer == "compile":
            return (torch.isclose(x, other, **TOLERANCES) if case.op == "compare" else x == other).all()
        if case.op == "compare":
            return (torch.allclose if peer == "torch" else torch.testing.assert_close)(x, other, **TOLERANCES)
        return torch.equal(x, other)

    return {"copy": copy, "flip_": lambda x, other: x.copy_(x.flip(case.flips))}.get(case.op, reduce)
