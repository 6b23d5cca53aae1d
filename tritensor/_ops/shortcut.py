"""The commonest call, a plain move of a torch tensor on a GPU, with one cache look-up and no operand.

That saves a microsecond in seven. Whatever is unusual or wrong goes to `moves`, which also names the cause.
"""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from tritensor._arrays import kinds
from tritensor._executors.selection import executor_for
from tritensor._layout.layout import Ints
from tritensor._ops import moves
from tritensor._plan.forms import CACHE_SIZE, Form
from tritensor._plan.plans import Plan
from tritensor._plan.walk import VECTOR_BYTES


def _choose(cls: type) -> Callable[..., Any]:
    torch = sys.modules.get("torch")
    return _into_new if torch is not None and issubclass(cls, torch.Tensor) else moves.into_new


# `moves.into_new`, or a faster function that does the same for this class of array.
into_new_for: Callable[[type], Callable[..., Any]] = lru_cache(64)(_choose)


def _into_new(x: Any, dims: Ints, dtype: Any, memory_format: Any, unless_in_format: bool = False) -> Any:
    try:
        address = x.data_ptr()
        layout = x.shape, x.stride(), x.dtype, x.is_conj(), x.is_neg(), x.device
        source, device, result, new_dtype, plan = _recipe(layout, address % VECTOR_BYTES, dims, dtype, memory_format)
        fits = address and x.storage_offset() * source.element.size + source.high <= x.untyped_storage().nbytes()
    except (RuntimeError, TypeError):
        fits = False
    if fits and unless_in_format and moves.is_in(source, memory_format):
        return x
    if fits and plan and (launchers := executor_for(device).launchers(plan, device)):
        # torch takes a fifth longer over a call with a keyword.
        if new_dtype is None:
            y = x.new_empty_strided(result.shape, result.strides)
        else:
            y = x.new_empty_strided(result.shape, result.strides, dtype=new_dtype)
        if (target := y.data_ptr()) % VECTOR_BYTES == 0:
            for launch in launchers:
                launch(address, target, ())
            return y
    return moves.into_new(x, dims, dtype, memory_format, unless_in_format)


@lru_cache(CACHE_SIZE)
def _recipe(layout: tuple[Any, ...], phase: int, *options: Any) -> tuple[Form, str, Form, Any, Plan | None]:
    """The source's form and device, the result's form, its torch dtype if that is another, and the plan."""
    tensors = kinds.torch_tensors()
    source, device = tensors.facts(*layout)
    result, plan = moves.new_recipe(source, phase, *options)
    name = result.element.name
    return source, device, result, None if name == source.element.name else tensors.TORCH_DTYPES[name], plan
