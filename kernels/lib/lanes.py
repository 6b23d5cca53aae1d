"""Running totals that stay within a thread. A lane lies in one thread, so its totals cost no shuffle."""

import triton
import triton.language as tl


@triton.jit
def by_lane(values: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    return tl.reshape(values, [LANES, values.numel // LANES])
