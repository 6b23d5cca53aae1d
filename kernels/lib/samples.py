"""Per-sample values. A program lies within one sample, reads that sample's values, and moves its pointers by them."""

from typing import NamedTuple

import triton
import triton.language as tl

from tritensor.kernels.lib.casts import decode, resolve
from tritensor.kernels.lib.indices import Divisor, Steps, divide
from tritensor.kernels.lib.items import advance


class Wide(int):
    """A kernel argument that has 64 bits even where the indices have 32."""


class Stride(NamedTuple):
    """On the two sides it counts aligned units, which proves that the pointers stay aligned. In extras, items."""

    source: Wide
    target: Wide
    extras: Steps


class BatchAxis(NamedTuple):
    size: Divisor
    stride: Stride


class WindowNumbers(NamedTuple):
    """See `Window`."""

    size: Wide
    extent: Wide
    start: Wide
    sign: Wide
    lowest: Wide
    highest: Wide
    column: Wide
    stride: Stride


class PerSample(NamedTuple):
    blocks: Divisor  # in one sample
    batch: tuple[BatchAxis, ...]
    windows: tuple[WindowNumbers, ...]
    fence: tuple[Wide, ...]  # bytes from the source pointer to the array's lowest, and the bytes in the array; or ()
    extra_starts: Steps  # see `Region`


class Sample(NamedTuple):
    """Where one sample's windows lie."""

    ranges: tl.tuple  # for each window, the first position that is inside the source, and how many are
    is_inside: tl.tensor  # every position of every window is
    fence: tl.tuple


@triton.jit
def enter_sample(
    block: tl.tensor, source: tl.tensor, target: tl.tensor, extras: tl.tuple, numbers: tl.tuple, GROUP: tl.constexpr
) -> tl.tuple:
    """The block within its sample, the pointers and extras moved to that sample, and its windows."""
    fence = ()
    if len(numbers.fence) > 0:
        fence = source.to(tl.int64) + numbers.fence[0], numbers.fence[1]
    if len(numbers.extra_starts) > 0:
        extras = _moved_extras(extras, 1, numbers.extra_starts)
    if len(numbers.batch) > 0:
        sample, block = divide(block, numbers.blocks)
        for k in tl.static_range(len(numbers.batch) - 1):
            sample, index = divide(sample, numbers.batch[k].size)
            source, target, extras = _moved(source, target, extras, index, numbers.batch[k].stride, GROUP)
        stride = numbers.batch[len(numbers.batch) - 1].stride
        source, target, extras = _moved(source, target, extras, sample, stride, GROUP)

    ranges, is_inside = (), tl.full([], True, tl.int1)
    for k in tl.static_range(len(numbers.windows)):
        start = numbers.windows[k].start
        if len(numbers.batch) > 0:
            shift = _shift(extras, numbers.windows[k], GROUP)
            source, _, extras = _moved(source, target, extras, shift, numbers.windows[k].stride, GROUP)
            start += shift
        first = _clamped(0 - start, 0, numbers.windows[k].size)
        count = _clamped(numbers.windows[k].extent - start, 0, numbers.windows[k].size) - first
        ranges += ((first.to(block.dtype), count.to(block.dtype)),)
        is_inside &= count == numbers.windows[k].size
    return block, source, target, extras, Sample(ranges, is_inside, fence)


@triton.jit
def _shift(extras: tl.tuple, window: tl.tuple, GROUP: tl.constexpr) -> tl.tensor:
    """Clamped, so that no value, however wild, can overflow an offset."""
    ITEM: tl.constexpr = GROUP.task.starts.element
    value = decode(resolve(tl.load(extras[GROUP.task.starts.extra] + window.column), ITEM), ITEM, False)
    if value.dtype == tl.uint64:
        value = tl.minimum(value, window.highest.to(tl.uint64))
    return window.sign * _clamped(value.to(tl.int64), window.lowest, window.highest)


@triton.jit
def _moved(
    source: tl.tensor, target: tl.tensor, extras: tl.tuple, count: tl.tensor, stride: tl.tuple, GROUP: tl.constexpr
) -> tl.tuple:
    SOURCE: tl.constexpr = GROUP.source
    TARGET: tl.constexpr = GROUP.target
    SOURCE_UNIT: tl.constexpr = GROUP.source_unit
    TARGET_UNIT: tl.constexpr = GROUP.target_unit
    count = count.to(tl.int64)
    source = advance(source, count * stride.source, SOURCE, SOURCE_UNIT)
    target = advance(target, count * stride.target, TARGET, TARGET_UNIT)
    return source, target, _moved_extras(extras, count, stride.extras)


@triton.jit
def _moved_extras(extras: tl.tuple, count: tl.tensor, steps: tl.tuple) -> tl.tuple:
    moved = ()
    for k in tl.static_range(len(extras)):
        if len(steps[k]) == 0:
            moved += (extras[k],)
        else:
            moved += (extras[k] + count * steps[k][0],)
    return moved


@triton.jit
def _clamped(value: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, lowest), highest)
