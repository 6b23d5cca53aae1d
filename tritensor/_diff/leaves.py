"""Leaves as they come out of a file, and the two kinds of them that `compare_state` does not know."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tritensor as tt
from tritensor._arrays import kinds
from tritensor._comparing.criteria import Criterion
from tritensor._comparing.leaves import Verdict, judge, operand_of
from tritensor._diff.files import Bytes
from tritensor._layout.layout import Ints

# An x87 long double has 10 bytes of value. The rest of its 12 or 16 is whatever was in memory.
_LONG_DOUBLE_BYTES = 10 if np.finfo(np.longdouble).nmant == 63 else np.dtype(np.longdouble).itemsize


class Deferred:
    """A leaf that takes memory to load, so that it is loaded only while it is compared."""

    def __init__(self, nbytes: int, load: Callable[[], object], view: Hashable = None) -> None:
        self.nbytes, self.load, self.view = nbytes, load, view


class Bits:
    """An array of a dtype that tritensor has no numbers for, such as text or float4. Equal bytes are equal."""

    def __init__(self, dtype: str, shape: Ints, data: NDArray[Any]) -> None:
        """`data` holds the bytes as integers, in the same way for all arrays of this dtype and shape."""
        self.dtype, self.shape, self.data, self.nbytes = dtype, shape, data, data.nbytes

    def __repr__(self) -> str:
        return f"{self.dtype} {self.shape} with bytes {tt.fingerprint(self.data)}"


def loaded(leaf: object) -> object:
    return loaded(leaf.load()) if isinstance(leaf, Deferred) else leaf


def verdict_on(name: str, actual: object, expected: object, criterion: Criterion, check_dtype: bool) -> Verdict:
    """Of two loaded leaves."""
    if not (isinstance(actual, Bits) or isinstance(expected, Bits)):
        return judge({name: (actual, expected)}, criterion, check_dtype)[name]
    (our_shape, our_dtype), (their_shape, their_dtype) = _shape_and_dtype(actual), _shape_and_dtype(expected)
    if not (isinstance(actual, Bits) and isinstance(expected, Bits)) or our_dtype != their_dtype:
        return Verdict("dtype", f"{our_dtype}, expected {their_dtype}")
    if our_shape != their_shape:
        return Verdict("shape", f"{our_shape}, expected {their_shape}")
    if tt.equal(actual.data, expected.data):
        return Verdict(None)
    return Verdict("values", f"the bytes differ; {our_dtype} is compared by its bytes, with no tolerance")


def are_copies(one: object, other: object) -> bool:
    return not verdict_on("", loaded(one), loaded(other), Criterion(equal_nan=True), check_dtype=True).kind


def as_numpy(array: Any) -> NDArray[Any]:
    """A view of an array, or a 0-d array of a number."""
    if kinds.is_torch(array):
        return tt.wrap(array.detach().resolve_conj().resolve_neg()).numpy()
    return np.asarray(array)


def view_of(leaf: Any) -> Hashable:
    """Equal for two leaves that a file stores as the very same elements. None where there is nothing to share."""
    if isinstance(leaf, Deferred):
        return leaf.view
    if isinstance(leaf, np.ndarray):
        return id(leaf) if leaf.size else None
    if kinds.is_torch(leaf) and leaf.numel():
        return leaf.data_ptr(), leaf.dtype, leaf.shape, leaf.stride(), leaf.is_conj(), leaf.is_neg()
    return None


def bits_of(array: NDArray[Any]) -> Bits:
    return Bits(_dtype_name(array.dtype), array.shape, _value_bytes(array))


def _shape_and_dtype(leaf: object) -> tuple[Ints, str]:
    if isinstance(leaf, Bits):
        return leaf.shape, leaf.dtype
    operand = operand_of(leaf)
    return ((), type(leaf).__name__) if operand is None else (operand.form.shape, operand.form.element.name)


def _dtype_name(dtype: np.dtype[Any]) -> str:
    """Without byte order or padding, which say nothing of the values."""
    if dtype.names:
        return "{" + ", ".join(f"{name}: {_dtype_name(dtype[name])}" for name in dtype.names) + "}"
    return str(dtype.newbyteorder("="))


def _value_bytes(array: NDArray[Any]) -> Bytes:
    """In row-major order, native byte order, and with no padding."""
    if array.dtype.names:
        return np.concatenate([_value_bytes(array[name]) for name in array.dtype.names])
    items = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).ravel()
    if items.dtype.type in (np.longdouble, np.clongdouble):
        parts = items.view(np.longdouble)
        parts = np.where(np.isnan(parts), np.nan, np.where(parts == 0, 0, parts))  # one NaN, and one zero
        return parts.view(np.uint8).reshape(-1, parts.itemsize)[:, :_LONG_DOUBLE_BYTES].ravel()
    return items.view(np.uint8)
