"""The kernel of every move but `flip_`."""

import triton
import triton.language as tl

from tritensor.kernels.lib.casts import cast, decode, encode, resolve, value_type
from tritensor.kernels.lib.items import store_items


@triton.jit
def copy(
    block: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    extras: tl.tuple,
    slot: tl.tuple,
    PATTERN: tl.constexpr,
    CONFIG: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    NATIVE_FLOAT8: tl.constexpr,
    TASK: tl.constexpr,
    ranges: tl.tuple = None,
    fence: tl.tuple = None,
) -> None:
    """Loads a block, casts it with any scale and bias, and stores it.

    `ranges` has, for each of the region's windows, the first position that is inside the source and how many are.
    """
    if fence is None:
        fence = ()
    if not TASK.chooses or _has_work(
        block, source, target, extras, slot, ranges, fence, PATTERN, CONFIG, SOURCE, TARGET, TASK
    ):
        pieces, ready = PATTERN(block, source, target, slot.origins, slot.geometry, CONFIG, SOURCE, TARGET, fence), ()
        for k in tl.static_range(len(pieces)):
            bits, pointers, inside, tracks = pieces[k]
            if TASK.chooses:
                inside &= _chosen(extras, tracks, ranges, TASK)
            ready += (
                (pointers, _converted(bits, extras, tracks, ranges, SOURCE, TARGET, NATIVE_FLOAT8, TASK), inside),
            )
        # Only now, because the compiler will not move a term's load ahead of a store.
        for k in tl.static_range(len(ready)):
            store_items(ready[k][0], ready[k][1], ready[k][2], TARGET)


@triton.jit
def _has_work(
    block: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    extras: tl.tuple,
    slot: tl.tuple,
    ranges: tl.tuple,
    fence: tl.tuple,
    PATTERN: tl.constexpr,
    CONFIG: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    TASK: tl.constexpr,
) -> tl.tensor:
    """Whether any item of the block is chosen. Only the tracks are used, so the compiler drops the pattern's loads."""
    pieces = PATTERN(block, source, target, slot.origins, slot.geometry, CONFIG, SOURCE, TARGET, fence)
    found = tl.zeros([1], tl.uint32)
    for k in tl.static_range(len(pieces)):
        found |= _chosen(extras, pieces[k][3], ranges, TASK).to(tl.uint32)
    return tl.reduce_or(tl.ravel(found), 0) != 0


@triton.jit
def _converted(
    bits: tl.tensor,
    extras: tl.tuple,
    tracks: tl.tuple,
    ranges: tl.tuple,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    NATIVE_FLOAT8: tl.constexpr,
    TASK: tl.constexpr,
) -> tl.tensor:
    """From the source's bits to the target's. Kernels are compiled with no fusion, so each step rounds."""
    if TASK.outside == "fill":
        low, high = extras[len(extras) - 2].to(bits.dtype), extras[len(extras) - 1].to(bits.dtype)
        bits = _in_windows_or(bits, tl.join(low, high) if SOURCE.size == 16 else low, tracks, ranges, SOURCE, TASK)
    bits = resolve(bits, SOURCE)
    if TASK.work is None:
        bits = cast(bits, SOURCE, TARGET, NATIVE_FLOAT8)
    else:
        WORK: tl.constexpr = TASK.work
        SCALE: tl.constexpr = TASK.scale
        BIAS: tl.constexpr = TASK.bias
        value = decode(bits, SOURCE, NATIVE_FLOAT8).to(value_type(WORK))
        if SCALE is not None:
            value *= _term(extras, tracks, ranges, SCALE, NATIVE_FLOAT8, TASK).to(value.dtype)
        if BIAS is not None:
            value += _term(extras, tracks, ranges, BIAS, NATIVE_FLOAT8, TASK).to(value.dtype)
        bits = encode(value, TARGET, NATIVE_FLOAT8)
    if TASK.outside == "zero":
        bits = _in_windows_or(bits, tl.zeros([], bits.dtype), tracks, ranges, TARGET, TASK)
    return resolve(bits, TARGET)


@triton.jit
def _term(
    extras: tl.tuple,
    tracks: tl.tuple,
    ranges: tl.tuple,
    TERM: tl.constexpr,
    NATIVE_FLOAT8: tl.constexpr,
    TASK: tl.constexpr,
) -> tl.tensor:
    ITEM: tl.constexpr = TERM.element
    if ITEM is None:
        value = extras[TERM.extra]
    else:
        pointers = extras[TERM.extra] + tracks[TERM.track]
        if TERM.overhangs:
            pointers, inside = tl.broadcast(pointers, _in_windows(tracks, ranges, TASK))
            bits = tl.load(pointers, inside, other=0)
        else:
            bits = tl.load(pointers)
        value = decode(resolve(bits, ITEM), ITEM, NATIVE_FLOAT8)
    return value


@triton.jit
def _chosen(extras: tl.tuple, tracks: tl.tuple, ranges: tl.tuple, TASK: tl.constexpr) -> tl.tensor:
    """Which items this region writes. Its twin writes the others."""
    if TASK.wanted is None:
        chosen = _in_windows(tracks, ranges, TASK)
    else:
        choice = tl.load(extras[TASK.samples.extra] + tracks[TASK.samples.track])
        chosen = choice != 0 if TASK.wanted else choice == 0
    return chosen


@triton.jit
def _in_windows(tracks: tl.tuple, ranges: tl.tuple, TASK: tl.constexpr) -> tl.tensor:
    WINDOWS: tl.constexpr = TASK.windows
    inside = tl.full([], WINDOWS > 0, tl.int1)
    for k in tl.static_range(WINDOWS):
        first, count = ranges[k]
        # As an unsigned number, a position before the first is huge, so one comparison tests both ends.
        inside &= _unsigned(tracks[len(tracks) - WINDOWS + k] - first) < _unsigned(count)
    return inside


@triton.jit
def _in_windows_or(
    bits: tl.tensor, other: tl.tensor, tracks: tl.tuple, ranges: tl.tuple, ITEM: tl.constexpr, TASK: tl.constexpr
) -> tl.tensor:
    inside = _in_windows(tracks, ranges, TASK)
    return tl.where(tl.expand_dims(inside, -1) if ITEM.size == 16 else inside, bits, other)


@triton.jit
def _unsigned(index: tl.tensor) -> tl.tensor:
    return index.to(tl.uint64 if index.dtype == tl.int64 else tl.uint32)
