"""Launching on a GPU: the only code that needs one."""

from collections.abc import Callable
from functools import lru_cache

from tritensor._arrays.devices import gpu_index
from tritensor._arrays.operand import Operand
from tritensor._executors.base import Executor
from tritensor._executors.triton_path import internals, tuning
from tritensor._executors.triton_path.launch import launch_for
from tritensor._executors.triton_path.targets import compiled_for, has_native_float8
from tritensor._optional import require
from tritensor._plan.forms import CACHE_SIZE
from tritensor._plan.planner import Plan
from tritensor._plan.schedule import Setting


class GpuExecutor(Executor):
    def __init__(self, setting: Setting | None = None) -> None:
        """With no setting, each plan gets the tuned one for its card, or else the default."""
        self._setting = setting

    def run(self, plan: Plan, source: Operand, target: Operand, flag: Operand | None = None) -> None:
        for part in plan.parts:
            _prepared(part, target.device, self._setting)(
                source.address, target.address, (flag.address,) if flag else ()
            )


def forget_launches() -> None:
    """After the tuning file has changed."""
    tuning.forget()
    _prepared.cache_clear()


@lru_cache(CACHE_SIZE)
def _prepared(plan: Plan, device: str, setting: Setting | None) -> Callable[[int, int, tuple[int, ...]], None]:
    """Everything about a launch that does not change from call to call."""
    for side in (plan.walk.source, plan.walk.target):
        if not side.aligned_to(1):
            raise ValueError(f"a GPU cannot reach {side.element.size}-byte items at an address of {side.phase} mod 16")
    index = gpu_index(device)
    # Triton loads a kernel onto the current device.
    with require("torch").cuda.device(index):
        target = internals.active_driver().get_current_target()
        launch = launch_for(plan, has_native_float8(target), setting or tuning.setting_for(plan, index))
        source_start, target_start, *integers = launch.arguments(0, 0, None)
        compiled, fixed = compiled_for(launch.variant, target, device), (*integers, *launch.variant.constants)
        return internals.launcher_for(compiled, launch.grid, index, (source_start, target_start), fixed)
