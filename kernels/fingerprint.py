"""The kernel of `fingerprint`. docs/fingerprint.md fixes every number here for good."""

import triton
import triton.language as tl

from tritensor.kernels.lib.casts import resolve
from tritensor.kernels.lib.registers import by_lane, nonzero_fields


@triton.jit
def fingerprint(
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
) -> None:
    """Adds each item's share to the fingerprint's two sums. The target is the source again, and is not read."""
    blocks, totals = slot.blocks, extras[0]
    LANES: tl.constexpr = CONFIG.lanes
    first, second = tl.zeros([LANES], tl.uint64), tl.zeros([LANES], tl.uint64)
    while block < blocks:
        pieces = PATTERN(block, source, target, slot.origins, slot.geometry, CONFIG, SOURCE, TARGET, ())
        for k in tl.static_range(len(pieces)):
            bits, inside, positions = pieces[k][0], pieces[k][2], pieces[k][3]
            # A 16-byte item has its halves on one more axis. A pattern may have gathered it from narrower ones.
            shares = contributions(resolve(bits, SOURCE), positions[0], len(bits.shape) > len(inside.shape), TASK)
            if SOURCE.conj or SOURCE.neg:
                # A masked lane's zero has become -0.0.
                shares = tl.where(inside, shares[0], 0), tl.where(inside, shares[1], 0)
            first += tl.sum(by_lane(shares[0], LANES), 1)
            second += tl.sum(by_lane(shares[1], LANES), 1)
        block += slot.programs
    tl.atomic_add(totals, tl.sum(first), sem="relaxed")
    tl.atomic_add(totals + 1, tl.sum(second), sem="relaxed")


@triton.jit
def contributions(bits: tl.tensor, position: tl.tensor, WHOLE_GROUP: tl.constexpr, TASK: tl.constexpr) -> tl.tuple:
    """For items of up to 16 bytes, whose row-major `position` in bytes lies in the group that holds them."""
    UNSIGNED: tl.constexpr = tl.uint64 if position.dtype == tl.int64 else tl.uint32
    if WHOLE_GROUP:
        low, high = tl.split(bits)
        weighted = _pair(low, 0, TASK) + _pair(high, 2, TASK)
    elif bits.dtype.primitive_bitwidth == 64:
        weighted = _pair(bits, (position >> 2) & 2, TASK)
    else:
        word = bits.to(tl.uint32) << (8 * (position & 3)).to(tl.uint32)
        weighted = _weighted(word, (position >> 2) & 3, TASK)
    key = _mixed((position.to(UNSIGNED) >> 4).to(tl.uint64))
    return weighted * (key | 1), weighted * (key >> 32 | key << 32 | 1)


@triton.jit
def _pair(words: tl.tensor, lane: tl.tensor, TASK: tl.constexpr) -> tl.tensor:
    return _weighted(words.to(tl.uint32), lane, TASK) + _weighted((words >> 32).to(tl.uint32), lane + 1, TASK)


@triton.jit
def _weighted(word: tl.tensor, lane: tl.tensor, TASK: tl.constexpr) -> tl.tensor:
    if TASK.bools:
        word = nonzero_fields(word, 0x7F7F7F7F) >> 7
    lower = tl.where(lane == 0, _number(0x6A09E667F3BCC909), _number(0xBB67AE8584CAA73B))
    upper = tl.where(lane == 2, _number(0x3C6EF372FE94F82B), _number(0xA54FF53A5F1D36F1))
    return word.to(tl.uint64) * tl.where(lane < 2, lower, upper)


@triton.jit
def _mixed(group: tl.tensor) -> tl.tensor:
    """SplitMix64's output number `group`, counted from 0, for the seed 0."""
    state = (group + 1) * _number(0x9E3779B97F4A7C15)
    state = (state ^ state >> 30) * _number(0xBF58476D1CE4E5B9)
    state = (state ^ state >> 27) * _number(0x94D049BB133111EB)
    return state ^ state >> 31


@triton.jit
def _number(VALUE: tl.constexpr) -> tl.tensor:
    return tl.full([], VALUE, tl.uint64)
