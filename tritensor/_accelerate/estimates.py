"""With `race=False`: where torch is thought to be faster, from the call's plan and from what tuning has stored."""

from tritensor._accelerate.calls import CALLS
from tritensor._accelerate.choices import Eligible
from tritensor._arrays.dtypes import as_element
from tritensor._caches import cached
from tritensor._executor import DryExecutor
from tritensor._layout.layout import Layout
from tritensor._optional import installed
from tritensor._plan.forms import CPU
from tritensor._selection import using
from tritensor._tensor import unbacked
from tritensor._triton import tuning

# On a GPU. An H100 takes about 20 µs to move this much, which is as long as the call takes on the host.
UNRACED_MIN_BYTES = 64 * 2**20
# Bytes of made-up address space for each tensor of a call that is only planned.
_ROOM = 2**56


def why_slower(call: Eligible) -> str | None:
    pattern, is_item_by_item = _planned(call)
    if pattern and call.gpu is not None and tuning.tuned_for(pattern, call.gpu).lost_to_torch:
        return "torch was faster when this card was tuned"
    # That is how torch's own kernels work, and they cost the host less.
    return "no faster than torch on this layout" if is_item_by_item else None


@cached
def _planned(call: Eligible) -> tuple[str | None, bool]:
    """Its pattern as tuning names it, and whether that goes item by item. A small call has no pattern."""
    if not installed("triton"):
        return None, False
    from tritensor._triton.scheduling import main_region
    from tritensor.kernels.patterns.general import General

    device = CPU if call.gpu is None else "cuda:0"
    arrays = [
        unbacked(place * _ROOM + each.phase, device, as_element(each.dtype), Layout(tuple(each.shape), each.strides))
        for place, each in enumerate(call.tensors, 1)
    ]
    try:
        with using(dry := DryExecutor(), dry):
            CALLS[call.op](*([arrays] if call.op == "cat" else arrays), *call.options)
    except Exception:
        # The call itself will fail in the same way, and then goes to torch.
        return None, False
    pattern = tuning.pattern_of(dry.plans[0]) if dry.plans else None
    return pattern, bool(pattern) and isinstance(main_region(dry.plans[0]).schedule.config, General)
