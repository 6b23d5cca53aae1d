"""`scale` and `bias`."""

import triton
import triton.language as tl

from tritensor.kernels.lib.casts import decode, encode, resolve, value_type


@triton.jit
def apply_terms(
    bits: tl.tensor,
    extras: tl.tuple,
    tracks: tl.tuple,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    NATIVE_FLOAT8: tl.constexpr,
    TASK: tl.constexpr,
) -> tl.tensor:
    """From source bits to target bits. Kernels are compiled with no fusion, so each step rounds."""
    WORK: tl.constexpr = TASK.work
    SCALE: tl.constexpr = TASK.scale
    BIAS: tl.constexpr = TASK.bias
    value = decode(bits, SOURCE, NATIVE_FLOAT8).to(value_type(WORK))
    if SCALE is not None:
        value *= _term(extras, tracks, SCALE, NATIVE_FLOAT8).to(value.dtype)
    if BIAS is not None:
        value += _term(extras, tracks, BIAS, NATIVE_FLOAT8).to(value.dtype)
    return encode(value, TARGET, NATIVE_FLOAT8)


@triton.jit
def _term(extras: tl.tuple, tracks: tl.tuple, TERM: tl.constexpr, NATIVE_FLOAT8: tl.constexpr) -> tl.tensor:
    ITEM: tl.constexpr = TERM.element
    if ITEM is None:
        value = extras[TERM.extra]
    else:
        value = decode(resolve(tl.load(extras[TERM.extra] + tracks[TERM.track]), ITEM), ITEM, NATIVE_FLOAT8)
    return value
