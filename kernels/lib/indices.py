"""From a flat index to offsets. `tritensor/_plan/indices.py` prepares the numbers."""

import triton
import triton.language as tl


@triton.jit
def divide(index: tl.tensor, divisor: tl.tuple) -> tl.tuple:
    """The quotient and the remainder."""
    size, magic, shift = divisor
    whole = scaled(index << 1, magic, shift)
    return whole, index - whole * size


@triton.jit
def locate(index: tl.tensor, axes: tl.tuple) -> tl.tuple:
    """The source and target offsets of a flat index. The compiler drops whichever is not used."""
    source, target = index * axes[0][0], index * axes[0][1]
    for k in tl.static_range(1, len(axes)):
        index = scaled(index, axes[k][2], axes[k][3])
        source += index * axes[k][0]
        target += index * axes[k][1]
    return source, target


@triton.jit
def below(index: tl.tensor, limit: tl.tensor, ALWAYS: tl.constexpr) -> tl.tensor:
    return tl.full(index.shape, True, tl.int1) if ALWAYS else index < limit


@triton.jit
def whole_vectors(items: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Rounded down, where `//` would round a negative offset up."""
    return items >> _log2(VECTOR)


@triton.constexpr_function
def _log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


@triton.jit
def scaled(index: tl.tensor, magic: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """The high half of the product, shifted: a division by a number that the planner knew."""
    UNSIGNED: tl.constexpr = tl.uint64 if magic.dtype == tl.int64 else tl.uint32
    return (tl.umulhi(index.to(UNSIGNED), magic.to(UNSIGNED)) >> shift.to(UNSIGNED)).to(magic.dtype)
