"""The kernel of every move but `flip_`."""

import triton
import triton.language as tl

from tritensor.kernels.lib.casts import cast, decode, encode, resolve, value_type
from tritensor.kernels.lib.items import store_items
from tritensor.kernels.lib.lanes import or_into

_SOME_CHOSEN, _SOME_LEFT = tl.constexpr(1), tl.constexpr(2)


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
    sample: tl.tuple = None,
) -> None:
    """Loads a block, casts it with any scale and bias, and stores it.

    Testing each item against a window costs more than moving it, so a block that lies wholly inside skips the tests.
    """
    operands = block, source, target, extras, slot
    if TASK.chooses:
        found = _survey(operands, sample, PATTERN, CONFIG, SOURCE, TARGET, TASK)
    if not TASK.chooses or found != _SOME_LEFT:
        if TASK.windows == 0:
            _copy_block(operands, (), (), PATTERN, CONFIG, SOURCE, TARGET, NATIVE_FLOAT8, TASK)
        elif found == _SOME_CHOSEN if TASK.outside == "kept" else sample.is_inside:
            # A block that is inside may still load whole words past its last item. A sample that is inside never does.
            fence = sample.fence if TASK.outside == "kept" else ()
            _copy_block(operands, (), fence, PATTERN, CONFIG, SOURCE, TARGET, NATIVE_FLOAT8, TASK)
        else:
            _copy_block(operands, sample.ranges, sample.fence, PATTERN, CONFIG, SOURCE, TARGET, NATIVE_FLOAT8, TASK)


@triton.jit
def _copy_block(
    operands: tl.tuple,
    ranges: tl.tuple,
    fence: tl.tuple,
    PATTERN: tl.constexpr,
    CONFIG: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    NATIVE_FLOAT8: tl.constexpr,
    TASK: tl.constexpr,
) -> None:
    block, source, target, extras, slot = operands
    pieces, ready = PATTERN(block, source, target, slot.origins, slot.geometry, CONFIG, SOURCE, TARGET, fence), ()
    for k in tl.static_range(len(pieces)):
        bits, pointers, inside, tracks = pieces[k]
        if TASK.chooses:
            inside &= _chosen(extras, tracks, ranges, TASK)
        ready += ((pointers, _converted(bits, extras, tracks, ranges, SOURCE, TARGET, NATIVE_FLOAT8, TASK), inside),)
    # Only now, because the compiler will not move a term's load ahead of a store.
    for k in tl.static_range(len(ready)):
        store_items(ready[k][0], ready[k][1], ready[k][2], TARGET)


@triton.jit
def _survey(
    operands: tl.tuple,
    sample: tl.tuple,
    PATTERN: tl.constexpr,
    CONFIG: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    TASK: tl.constexpr,
) -> tl.tensor:
    """Whether the block has items that are chosen, and items that are not. The compiler drops the pattern's loads."""
    block, source, target, extras, slot = operands
    ranges = sample.ranges if TASK.windows > 0 else ()
    fence = sample.fence if TASK.windows > 0 else ()
    pieces = PATTERN(block, source, target, slot.origins, slot.geometry, CONFIG, SOURCE, TARGET, fence)
    found = tl.zeros([1], tl.int32)
    for k in tl.static_range(len(pieces)):
        kinds = tl.where(_chosen(extras, pieces[k][3], ranges, TASK), _SOME_CHOSEN, _SOME_LEFT)
        found = or_into(found, kinds, CONFIG.lanes)
    return tl.reduce_or(tl.ravel(found), 0)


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
    """With no `ranges`, every item is inside, unless the region has no window and is all fill."""
    inside = tl.full([], TASK.windows > 0, tl.int1)
    for k in tl.static_range(len(ranges)):
        first, count = ranges[k]
        # As an unsigned number, a position before the first is huge, so one comparison tests both ends.
        inside &= _unsigned(tracks[len(tracks) - len(ranges) + k] - first) < _unsigned(count)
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
