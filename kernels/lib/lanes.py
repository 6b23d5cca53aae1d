"""Running totals that stay within a thread. A lane lies in one thread, so its totals cost no shuffle."""

import triton
import triton.language as tl


@triton.jit
def or_into(found: tl.tensor, words: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """For a later `tl.reduce_or`. Only a pattern with lanes gives pieces of like shapes, so others reduce now."""
    if LANES == 1:
        words = tl.reduce_or(tl.ravel(words + tl.zeros([1], words.dtype)), 0, keep_dims=True)
    return found | words


@triton.jit
def by_lane(values: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    return tl.reshape(values, [LANES, values.numel // LANES])
