"""The kernels that read and sum up, each over any access pattern. A capped grid strides over the blocks.

Programs merge their totals with integer atomics, so the order in which they finish changes nothing.
"""

from typing import Any

import triton
import triton.language as tl

from tritensor.kernels.casts import resolve, value_type
from tritensor.kernels.closeness import errors
from tritensor.kernels.comparison import differences
from tritensor.kernels.hashing import contributions
from tritensor.kernels.items import load_items
from tritensor.kernels.naming import named
from tritensor.kernels.registers import columns_of, unpack_words


@triton.jit(repr=named("equal"))
def equal(
    source: tl.tensor,
    target: tl.tensor,
    extras: tl.tuple,
    blocks: tl.tensor,
    geometry: tl.tuple,
    origins: tl.tuple,
    PATTERN: tl.constexpr,
    CONFIG: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    NATIVE_FLOAT8: tl.constexpr,
    TASK: tl.constexpr,
) -> None:
    """Clears a flag, which starts as 1, if any pair differs.

    It polls the flag once a block. Warps may see it fall at different times, so it only steers the
    loop through a reduction over the program.
    """
    block, flag = tl.program_id(0).to(blocks.dtype), extras[0]
    found = tl.max(_fallen(flag + tl.zeros([128], tl.int32)))
    while (block < blocks) & (found == 0):
        found = _fallen(flag)
        pieces = PATTERN(block, source, target, origins, geometry, CONFIG, SOURCE, TARGET)
        for k in tl.static_range(len(pieces)):
            first, pointers, inside = pieces[k][:3]
            second = first if TASK.alias else resolve(load_items(pointers, inside, TARGET), TARGET)
            words = differences(resolve(first, SOURCE), second, SOURCE, TARGET, TASK, NATIVE_FLOAT8)
            if not TASK.packed:
                # Masked lanes hold zeros, which a lazy neg bit could tell apart.
                words = tl.where(inside, words, 0)
            found |= words
        found = tl.reduce_or(found, None)
        block += tl.num_programs(0)
    tl.store(flag, 0, found != 0)


@triton.jit(repr=named("compare"))
def compare(
    source: tl.tensor,
    target: tl.tensor,
    extras: tl.tuple,
    blocks: tl.tensor,
    geometry: tl.tuple,
    origins: tl.tuple,
    PATTERN: tl.constexpr,
    CONFIG: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    NATIVE_FLOAT8: tl.constexpr,
    TASK: tl.constexpr,
) -> None:
    """Counts the pairs that are not close, and finds the first of them and the largest errors.

    Masked lanes hold zeros on both sides, which count for nothing.
    """
    WORK: tl.constexpr = TASK.work
    NOWHERE: tl.constexpr = blocks.dtype.get_int_max_value()
    block, totals = tl.program_id(0).to(blocks.dtype), extras[0]
    rtol, atol = extras[1].to(value_type(WORK)), extras[2].to(value_type(WORK))
    LANES: tl.constexpr = _lanes(CONFIG)
    count, first = tl.zeros([LANES], blocks.dtype), tl.full([LANES], NOWHERE, blocks.dtype)
    most_absolute, most_relative = tl.zeros([LANES], rtol.dtype), tl.zeros([LANES], rtol.dtype)
    while block < blocks:
        pieces = PATTERN(block, source, target, origins, geometry, CONFIG, SOURCE, TARGET)
        for k in tl.static_range(len(pieces)):
            actual, pointers, inside, positions = pieces[k]
            actual, expected = resolve(actual, SOURCE), resolve(load_items(pointers, inside, TARGET), TARGET)
            if TASK.paired is not None and SOURCE.size == 4:
                ITEM: tl.constexpr = TASK.paired
                actual, expected = unpack_words(actual, ITEM), unpack_words(expected, ITEM)
                close, absolute, relative = errors(actual, expected, rtol, atol, ITEM, ITEM, NATIVE_FLOAT8, TASK)
            else:
                close, absolute, relative = errors(actual, expected, rtol, atol, SOURCE, TARGET, NATIVE_FLOAT8, TASK)
            found, lowest = _mismatches(close, positions[0], NOWHERE, LANES, CONFIG)
            count, first = count + found, tl.minimum(first, lowest)
            # Both of these pass over NaN.
            most_absolute = tl.maximum(most_absolute, tl.max(_by_lane(absolute, LANES), 1))
            most_relative = tl.maximum(most_relative, tl.max(_by_lane(relative, LANES), 1))
        block += tl.num_programs(0)

    tl.atomic_add(totals, tl.sum(count).to(tl.uint64), sem="relaxed")
    tl.atomic_max(totals + 1, (-1 - tl.min(first).to(tl.int64)).to(tl.uint64), sem="relaxed")
    # Floats that are not negative sort as their bits do.
    tl.atomic_max(totals + 2, tl.max(most_absolute).to(tl.float64).to(tl.uint64, bitcast=True), sem="relaxed")
    tl.atomic_max(totals + 3, tl.max(most_relative).to(tl.float64).to(tl.uint64, bitcast=True), sem="relaxed")


@triton.jit(repr=named("fingerprint"))
def fingerprint(
    source: tl.tensor,
    target: tl.tensor,
    extras: tl.tuple,
    blocks: tl.tensor,
    geometry: tl.tuple,
    origins: tl.tuple,
    PATTERN: tl.constexpr,
    CONFIG: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    NATIVE_FLOAT8: tl.constexpr,
    TASK: tl.constexpr,
) -> None:
    """Adds each item's share to the fingerprint's two sums. The target is the source again, and is not read."""
    block, totals = tl.program_id(0).to(blocks.dtype), extras[0]
    LANES: tl.constexpr = _lanes(CONFIG)
    first, second = tl.zeros([LANES], tl.uint64), tl.zeros([LANES], tl.uint64)
    while block < blocks:
        pieces = PATTERN(block, source, target, origins, geometry, CONFIG, SOURCE, TARGET)
        for k in tl.static_range(len(pieces)):
            bits, inside, positions = pieces[k][0], pieces[k][2], pieces[k][3]
            shares = contributions(resolve(bits, SOURCE), positions[0], SOURCE, TASK)
            if SOURCE.conj or SOURCE.neg:
                # A masked lane's zero has become -0.0.
                shares = tl.where(inside, shares[0], 0), tl.where(inside, shares[1], 0)
            first += tl.sum(_by_lane(shares[0], LANES), 1)
            second += tl.sum(_by_lane(shares[1], LANES), 1)
        block += tl.num_programs(0)
    tl.atomic_add(totals, tl.sum(first), sem="relaxed")
    tl.atomic_add(totals + 1, tl.sum(second), sem="relaxed")


@triton.jit
def _mismatches(
    close: tl.tensor, positions: tl.tensor, NOWHERE: tl.constexpr, LANES: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """How many each lane has, and the lowest position of any."""
    if _positions_run_on(CONFIG):
        # One sum gives both. The count is its low five bits, and its exponent names the first place.
        places, total = columns_of(close), tl.zeros([LANES, 1], tl.float32)
        for k in tl.static_range(len(places)):
            total = tl.where(places[k], total, total + ((1 << 20 >> k) + 1))
        total = tl.ravel(total)
        lowest = tl.ravel(columns_of(positions)[0]) + (127 + 20 - (total.to(tl.int32, bitcast=True) >> 23))
        result = total.to(tl.int32) & 31, tl.where(total == 0, NOWHERE, lowest)
    else:
        count = tl.sum(_by_lane(tl.where(close, 0, 1), LANES), 1)
        result = count, tl.min(_by_lane(tl.where(close, NOWHERE, positions), LANES), 1)
    return result


@triton.constexpr_function
def _positions_run_on(config: Any) -> bool:
    return hasattr(config, "track_units") and config.track_units[0] > 1


@triton.constexpr_function
def _lanes(config: Any) -> int:
    """A lane lies in one thread, so its running totals cost no shuffle. A pattern with no lanes keeps one of each."""
    return int(config.lanes) if hasattr(config, "lanes") else 1


@triton.jit
def _by_lane(values: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    return tl.reshape(values, [LANES, values.numel // LANES])


@triton.jit
def _fallen(flag: tl.tensor) -> tl.tensor:
    """Non-zero once any program has cleared the flag."""
    return tl.load(flag, volatile=True).to(tl.uint32) - 1
