"""Running totals that stay within a thread."""

from typing import Any

import triton
import triton.language as tl


@triton.constexpr_function
def lanes_of(config: Any) -> int:
    """A lane lies in one thread, so its running totals cost no shuffle. A pattern with no lanes keeps one of each."""
    return int(config.lanes) if hasattr(config, "lanes") else 1


@triton.jit
def by_lane(values: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    return tl.reshape(values, [LANES, values.numel // LANES])
