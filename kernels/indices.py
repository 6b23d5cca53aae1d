"""From a flat index to offsets. `tritensor/_plan/indices.py` prepares the numbers."""

import triton
import triton.language as tl


@triton.jit
def quotient(index: tl.tensor, magic: tl.tensor, shift: tl.tensor) -> tl.tensor:
    UNSIGNED: tl.constexpr = tl.uint64 if magic.dtype == tl.int64 else tl.uint32
    number = index.to(UNSIGNED)
    return ((tl.umulhi(number, magic.to(UNSIGNED)) + number) >> shift.to(UNSIGNED)).to(magic.dtype)


@triton.jit
def divide(index: tl.tensor, divisor: tl.tuple) -> tl.tuple:
    size, magic, shift = divisor
    whole = quotient(index, magic, shift)
    return whole, index - whole * size


@triton.jit
def locate(index: tl.tensor, axes: tl.tuple) -> tl.tuple:
    """The source and target offsets of a flat index. The compiler drops whichever is not used."""
    source, target = index * axes[0][0], index * axes[0][1]
    for k in tl.static_range(1, len(axes)):
        index = quotient(index, axes[k][2], axes[k][3])
        source += index * axes[k][0]
        target += index * axes[k][1]
    return source, target
