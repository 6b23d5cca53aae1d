"""Every use of torch's private API. Checked on torch 2.11 to 2.14."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

# An autograd.Function that records one level of torch.func and no more, as torch's own operators do.
SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction

_PLAIN = torch.Tensor, torch.nn.Parameter
# Subclasses with which torch itself stands in for a plain tensor.
_STAND_INS = {
    "torch._subclasses.fake_tensor": "FakeTensor",
    "torch._subclasses.functional_tensor": "FunctionalTensor",
    "torch.distributed._functional_collectives": "AsyncCollectiveTensor",
}


def is_followed(tensor: torch.Tensor) -> bool:
    """Whether torch may need to see an op on this tensor, so that going straight to its memory would be wrong."""
    return (
        type(tensor) not in _PLAIN
        or (tensor.requires_grad and torch.is_grad_enabled())
        or tensor.is_meta
        or forward_ad._current_level >= 0
        or _len_torch_dispatch_stack() > 0
        # A tracer above autograd has a stack of its own, which is slow to ask, and comes with a function mode.
        or (_is_torch_function_mode_enabled() and torch._ops._len_torch_dispatch_stack_pre_dispatch() > 0)
        or _are_functorch_transforms_active()
        or _is_tracing()
        or bool(get_eval_frame_callback())
    )


def dynamo_is_watching() -> bool:
    """Also true in a frame that Dynamo has skipped, because it would still trace the frames below."""
    return bool(get_eval_frame_callback())


def is_recorded(tensor: torch.Tensor) -> bool:
    """By autograd, in either mode."""
    return (tensor.requires_grad and torch.is_grad_enabled()) or has_tangent(tensor)


def has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad._current_level >= 0 and dual_parts(tensor)[1] is not None


def dual_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Its primal and tangent. A compiled graph opens the one level that there is without telling `forward_ad`."""
    primal, tangent = forward_ad.unpack_dual(tensor, level=0)
    return primal, tangent


def is_known_type(cls: type) -> bool:
    return cls in _PLAIN or _STAND_INS.get(cls.__module__) == cls.__name__


def is_eager(tensor: torch.Tensor) -> bool:
    """Whether it has memory, and nothing but backward-mode autograd follows it."""
    return not (torch.compiler.is_compiling() or has_tangent(tensor) or is_followed(tensor.detach()))


def is_leaf_or_view_of_one(tensor: torch.Tensor) -> bool:
    return tensor.is_leaf or (tensor._base is not None and tensor._base.is_leaf)


def transforms_active() -> bool:
    return _are_functorch_transforms_active()


def is_pending_type(cls: type) -> bool:
    """That of a functional collective's result, whose memory is ready once its `wait()` has returned."""
    return cls.__name__ == "AsyncCollectiveTensor" and is_known_type(cls)


def has_data_dependent_sizes(tensor: torch.Tensor) -> bool:
    shapes = sys.modules.get("torch.fx.experimental.symbolic_shapes")
    return shapes is not None and bool(shapes.has_free_unbacked_symbols(tensor))


def is_known_packed(tensor: torch.Tensor, fastest_first: tuple[int, ...]) -> bool:
    """For a tensor that is being compiled. False where the answer would depend on data."""
    holds, step = torch.fx.experimental.symbolic_shapes.guard_or_false, 1
    for dim in fastest_first:
        if not (holds(tensor.shape[dim] == 1) or holds(tensor.stride(dim) == step)):
            return holds(tensor.numel() == 0)
        step = step * tensor.shape[dim]
    return True


def is_symbolic(number: Any) -> bool:
    """Dynamo hides this from `isinstance`."""
    if torch.compiler.is_dynamo_compiling():
        return not torch.fx.experimental.symbolic_shapes.has_static_value(number)
    return isinstance(number, torch.SymFloat | torch.SymInt)


def autograd_kernel(operator: Any, function: Any) -> Callable[..., Any]:
    """The operator's kernel for the Autograd key. `function.forward` gets the rest of the dispatch as a first argument.

    `torch.library.register_autograd` would silently give zeros in forward mode, and fail in `torch.func.grad`.
    """

    def kernel(keys: Any, *arguments: Any) -> Any:
        modes = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

        def below(*arguments: Any) -> Any:
            # A Function turns both modes off, but an outer level of torch.func still needs them.
            with (
                torch.set_grad_enabled(modes[0]),
                forward_ad._set_fwd_grad_enabled(modes[1]),
                torch._C._AutoDispatchBelowAutograd(),
            ):
                return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

        tensors = (argument for argument in arguments if isinstance(argument, torch.Tensor))
        if not any((modes[0] and each.requires_grad) or dual_parts(each)[1] is not None for each in tensors):
            return below(*arguments)
        with enable_single_level_autograd_function():
            return function.apply(below, *arguments)

    return kernel


def constant_when_traced(function: Callable[..., str]) -> Callable[..., str]:
    """As `torch.compiler.assume_constant_result`, which would take seconds to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def forward_mode() -> Any:
    """A context that turns forward mode back on."""
    return forward_ad._set_fwd_grad_enabled(True)


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def has_kernel(name: str, key: str) -> bool:
    """Of an ATen op. A build for the CPU alone has none for "CUDA"."""
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(f"aten::{name}", key)


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Dynamo then skips its frames and all below them, at no cost for each call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def autograd_node_name() -> str | None:
    """Of the node whose backward this thread is running."""
    node = torch._C._current_autograd_node()
    return node.name() if node else None


def no_torch_functions() -> Any:
    """A context in which reading a tensor's layout runs no `__torch_function__` of a subclass or a mode."""
    return torch._C.DisableTorchFunction()


def to_device_kernel(operator: Any) -> Callable[..., Any]:
    """For a kernel at the BackendSelect key: calls the next one, given the key set and the arguments."""
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    return lambda keys, *arguments, **options: operator.redispatch(keys & below, *arguments, **options)
