"""`copy`, `flip`, `flip_` and `contiguous`."""

from typing import Any, TypeVar, cast, overload

from tritensor._api.routing import are_tensors, is_followed, is_proxy, record
from tritensor._arrays import kinds
from tritensor._layout.arguments import IntsLike, as_ints
from tritensor._layout.formats import as_format
from tritensor._layout.layout import Ints
from tritensor._ops import fusion, moves
from tritensor._ops.shortcut import into_new_for
from tritensor._ops.untraced import untraced

Array = TypeVar("Array")
Out = TypeVar("Out")


@overload
def copy(
    x: Array,
    *,
    dtype: Any = None,
    memory_format: Any = "preserve",
    scale: Any = None,
    bias: Any = None,
    out: None = None,
) -> Array: ...
@overload
def copy(
    x: Any, *, dtype: Any = None, memory_format: Any = "preserve", scale: Any = None, bias: Any = None, out: Out
) -> Out: ...
def copy(
    x: Any, *, dtype: Any = None, memory_format: Any = "preserve", scale: Any = None, bias: Any = None, out: Any = None
) -> Any:
    """`x * scale + bias`, restrided and cast in one pass. It is the same kind of array as `x`, or `out` itself.

    `scale` and `bias` are numbers, or arrays that broadcast to the result. `out` is any writable view that `x`
    broadcasts to. Where it overlaps an input, the input is read first.
    """
    return flip(x, (), dtype=dtype, memory_format=memory_format, scale=scale, bias=bias, out=out)


@overload
def flip(
    x: Array,
    dims: IntsLike,
    *,
    dtype: Any = None,
    memory_format: Any = "preserve",
    scale: Any = None,
    bias: Any = None,
    samples: Any = None,
    out: None = None,
) -> Array: ...
@overload
def flip(
    x: Any,
    dims: IntsLike,
    *,
    dtype: Any = None,
    memory_format: Any = "preserve",
    scale: Any = None,
    bias: Any = None,
    samples: Any = None,
    out: Out,
) -> Out: ...
def flip(
    x: Any,
    dims: IntsLike,
    *,
    dtype: Any = None,
    memory_format: Any = "preserve",
    scale: Any = None,
    bias: Any = None,
    samples: Any = None,
    out: Any = None,
) -> Any:
    """As `copy`, with the `dims` of `x` reversed in the same pass.

    `samples`, a bool array of length `x.shape[0]`, chooses which samples are flipped. The rest are copied.
    """
    plain, followed = scale is None and bias is None and samples is None, is_followed(x)
    if plain and not followed:
        if out is None:
            return into_new_for(type(x))(x, as_ints(dims, "dims"), dtype, memory_format)
        if not is_followed(out):
            return moves.into_out(x, as_ints(dims, "dims"), dtype, memory_format, out)
    arrays = scale, bias, samples, out
    followed = followed or any(is_followed(value) for value in arrays if value is not None)
    if followed and any(is_proxy(value) for value in (x, *arrays)):
        options = {"dtype": dtype, "memory_format": memory_format, "scale": scale, "bias": bias}
        return record(flip, x, dims, **options, samples=samples, out=out)
    arguments = x, as_ints(dims, "dims"), dtype, memory_format, *arrays
    return (_through_operators if followed and are_tensors(x, out) else _flip_in_memory)(*arguments)


def flip_(x: Array, dims: IntsLike) -> Array:
    """Reverses `dims` of `x` in place, with no full-size temporary, and returns `x`."""
    followed = is_followed(x)
    if followed and is_proxy(x):
        return cast(Array, record(flip_, x, dims))
    if followed and kinds.is_torch(x):
        _operator_calls(x).flip_in_place(x, as_ints(dims, "dims"))
    else:
        _flip_in_place_in_memory(x, as_ints(dims, "dims"))
    return x


def contiguous(x: Array, memory_format: Any = "contiguous") -> Array:
    """`x` itself if it is already in that format, else a copy that is."""
    result: Array
    if not is_followed(x):
        result = into_new_for(type(x))(x, (), None, as_format(memory_format), True)
    elif is_proxy(x):
        result = record(contiguous, x, memory_format)
    elif kinds.is_torch(x):
        from tritensor._torch import calls

        name = as_format(memory_format)
        result = calls.unchanged(x, name) if calls.is_in(x, name) else copy(x, memory_format=name)  # type: ignore[arg-type, assignment]
    else:
        result = _contiguous_in_memory(x, memory_format)
    return result


_flip_in_memory, _contiguous_in_memory = untraced(fusion.flip), untraced(moves.contiguous)


@untraced
def _flip_in_place_in_memory(x: Any, dims: Ints) -> None:
    moves.flip_in_place(kinds.describe(x), dims)


def _through_operators(
    x: Any, dims: Ints, dtype: Any, memory_format: Any, scale: Any, bias: Any, samples: Any, out: Any
) -> Any:
    from tritensor._torch import calls

    request = calls.request_for(x, dims, dtype, memory_format, scale, bias, samples, out)
    module = _operator_calls(x, out, *request.tensors)
    if out is None:
        return module.move(x, request)
    module.move_out(x, request, out)
    return out


def _operator_calls(*tensors: Any) -> Any:
    if kinds.dtensors_exist():
        # Imported even for plain tensors, which under torch.func may hide a DTensor.
        from tritensor._torch import dtensors

        if any(kinds.is_dtensor(tensor) for tensor in tensors):
            return dtensors
    from tritensor._torch import calls

    return calls
