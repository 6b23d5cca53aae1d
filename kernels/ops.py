"""The kernels that are launched: one for each op, each over any access pattern."""

from typing import Any

import triton
import triton.language as tl

from tritensor.kernels.casts import cast, resolve
from tritensor.kernels.comparison import differences
from tritensor.kernels.items import load_items, store_items


def _named(op: str) -> Any:
    """Puts the pattern into the name that a profiler shows."""
    return lambda variant: f"tritensor_{op}_{variant.constants['PATTERN'].__name__}"


@triton.jit(repr=_named("copy"))
def copy(
    source: tl.tensor,
    target: tl.tensor,
    blocks: tl.tensor,
    geometry: tl.tuple,
    PATTERN: tl.constexpr,
    CONFIG: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    NATIVE_FLOAT8: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """One program loads one block, casts it unless it is moving WORDS, and stores it. The two sides do not overlap."""
    pieces = PATTERN(tl.program_id(0).to(blocks.dtype), source, target, geometry, CONFIG, SOURCE, TARGET)
    for k in tl.static_range(len(pieces)):
        bits, pointers, inside = pieces[k]
        if not WORDS:
            bits = resolve(cast(resolve(bits, SOURCE), SOURCE, TARGET, NATIVE_FLOAT8), TARGET)
        store_items(pointers, bits, inside, TARGET)


@triton.jit(repr=_named("equal"))
def equal(
    source: tl.tensor,
    target: tl.tensor,
    flag: tl.tensor,
    blocks: tl.tensor,
    geometry: tl.tuple,
    PATTERN: tl.constexpr,
    CONFIG: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    NATIVE_FLOAT8: tl.constexpr,
    RULE: tl.constexpr,
) -> None:
    """Clears the byte at `flag`, which starts as 1, if any pair differs.

    A capped grid strides over the blocks in address order, and polls the flag once a block. Warps
    may see it fall at different times, so it only steers the loop through a reduction over the program.
    """
    block = tl.program_id(0).to(blocks.dtype)
    found = tl.max(_fallen(flag + tl.zeros([128], tl.int32)))
    while (block < blocks) & (found == 0):
        found = _fallen(flag)
        pieces = PATTERN(block, source, target, geometry, CONFIG, SOURCE, TARGET)
        for k in tl.static_range(len(pieces)):
            first, pointers, inside = pieces[k]
            second = first if RULE.alias else resolve(load_items(pointers, inside, TARGET), TARGET)
            words = differences(resolve(first, SOURCE), second, SOURCE, TARGET, RULE, NATIVE_FLOAT8)
            if not RULE.packed:
                # Masked lanes hold zeros, which a lazy neg bit could tell apart.
                words = tl.where(inside, words, 0)
            found |= words
        found = tl.reduce_or(found, None)
        block += tl.num_programs(0)
    tl.store(flag, 0, found != 0)


@triton.jit
def _fallen(flag: tl.tensor) -> tl.tensor:
    """Non-zero once any program has cleared the flag."""
    return tl.load(flag, volatile=True).to(tl.uint32) - 1
