"""One item's share of a fingerprint's two sums. docs/fingerprint.md fixes every number here for good."""

import triton
import triton.language as tl

from tritensor.kernels.comparison import nonzero_lanes


@triton.jit
def contributions(bits: tl.tensor, position: tl.tensor, ITEM: tl.constexpr, TASK: tl.constexpr) -> tl.tuple:
    """For items of up to 16 bytes, whose row-major `position` in bytes is a multiple of their size."""
    UNSIGNED: tl.constexpr = tl.uint64 if position.dtype == tl.int64 else tl.uint32
    if ITEM.size == 16:
        low, high = tl.split(bits)
        weighted = _pair(low, 0, TASK) + _pair(high, 2, TASK)
    elif ITEM.size == 8:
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
        word = nonzero_lanes(word, 0x7F7F7F7F) >> 7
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
