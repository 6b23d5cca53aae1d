"""`torch.ops.tritensor`: each operator's schema, its kernel for real tensors, and its kernel for fake ones.

Their arguments are already checked. Dims count from the front, and an order lists dims from fastest to slowest.
"""

from typing import Any

import torch
from torch import Tensor

from tritensor._arrays import kinds
from tritensor._arrays.dtypes import as_element
from tritensor._arrays.torch_internals import has_data_dependent_sizes
from tritensor._comparing import equal as equality
from tritensor._layout import formats
from tritensor._ops import fusion, moves
from tritensor._ops.fusion import Fusion
from tritensor._ops.untraced import untraced
from tritensor._ops.writing import dense_form

LIBRARY = torch.library.Library("tritensor", "DEF")

# Each term is a tensor, a number or absent. `mask` is `samples`, with dims added so that it broadcasts.
_OPTIONS = "Tensor? scale, Tensor? bias, Tensor? mask, Scalar? scale_number, Scalar? bias_number"


def _move(x: Tensor, dims: list[int], dtype: torch.dtype, order: list[int] | None, follow: bool, *options: Any) -> Any:
    source = kinds.describe(x, allow_recorded=True)
    form = dense_form(source.form, as_element(dtype), formats.PRESERVE if order is None else tuple(order))
    return fusion.into_new(x, source, tuple(dims), form, _fusion(*options)._replace(terms_follow_source=follow))


def _fake_move(x: Tensor, dims: list[int], dtype: torch.dtype, order: list[int] | None, *options: Any) -> Tensor:
    if order is not None:
        return torch.empty_permuted(x.shape, order[::-1], dtype=dtype, device=x.device)
    if has_data_dependent_sizes(x):
        return torch.empty_like(x, dtype=dtype)
    return x.new_empty_strided(x.shape, formats.preserved_strides(tuple(x.shape), x.stride()), dtype=dtype)


def _move_out(out: Tensor, x: Tensor, dims: list[int], *options: Any) -> None:
    source, target = (kinds.describe(tensor, allow_recorded=True) for tensor in (x, out))
    fusion.write(source, tuple(dims), target, _fusion(*options))


def _flip_in_place(x: Tensor, dims: list[int]) -> None:
    moves.flip_in_place(kinds.describe(x, allow_recorded=True), tuple(dims))


def _equal(a: Tensor, b: Tensor, equal_nan: bool, bitwise: bool) -> Any:
    return equality.equal(a, b, equal_nan, bitwise, _fake_equal(a))


def _fake_equal(a: Tensor, *others: Any) -> Tensor:
    return a.new_empty((), dtype=torch.bool)


def _fusion(scale: Tensor | None, bias: Tensor | None, mask: Tensor | None, *numbers: float | None) -> Fusion:
    def option(tensor: Tensor | None, number: float | None = None) -> fusion.Option:
        if tensor is not None:
            return kinds.describe(tensor, allow_recorded=True)
        return None if number is None else float(number)

    return Fusion(option(scale, numbers[0]), option(bias, numbers[1]), option(mask))


def _define(schema: str, real: Any, fake: Any = lambda *arguments: None) -> Any:
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    kernels = {"CompositeExplicitAutograd": untraced(real)}
    # torch would otherwise resolve its lazy bits with a copy of its own.
    for key, kernel in (kernels | dict.fromkeys(("Conjugate", "Negative"), torch.library.fallthrough_kernel)).items():
        LIBRARY.impl(name, kernel, key)
    torch.library.register_fake(f"tritensor::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.tritensor, name).default


move = _define(
    f"move(Tensor x, int[] dims, ScalarType dtype, int[]? order, bool terms_follow_source, {_OPTIONS}) -> Tensor",
    _move,
    _fake_move,
)
move_out = _define(f"move_out(Tensor(a!) target, Tensor x, int[] dims, {_OPTIONS}) -> ()", _move_out)
flip_in_place = _define("flip_in_place(Tensor(a!) x, int[] dims) -> ()", _flip_in_place)
equal = _define("equal(Tensor a, Tensor b, bool equal_nan, bool bitwise) -> Tensor", _equal, _fake_equal)
