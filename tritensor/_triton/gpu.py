"""Launching on a GPU: the only code that needs one."""

from functools import lru_cache

from tritensor._arrays.devices import gpu_index
from tritensor._arrays.operand import Operand
from tritensor._executors.base import Executor, Extras, Launcher, as_arguments
from tritensor._optional import require
from tritensor._plan.forms import CACHE_SIZE
from tritensor._plan.plans import Plan
from tritensor._triton import internals, tuning
from tritensor._triton.launch import launch_for
from tritensor._triton.targets import compiled_for, has_native_float8
from tritensor.kernels.schedule import Setting


class GpuExecutor(Executor):
    def __init__(self, setting: Setting | None = None) -> None:
        """With no setting, each plan gets the tuned one for its card, or else the default."""
        self._setting = setting

    def run(self, plan: Plan, source: Operand, target: Operand, extras: Extras = ()) -> None:
        more = as_arguments(extras) if extras else ()
        for launch in _prepared(plan, target.device, self._setting):
            launch(source.address, target.address, more)

    def launchers(self, plan: Plan, device: str) -> list[Launcher]:
        return _prepared(plan, device, self._setting)


def forget_launches() -> None:
    """After the tuning file has changed."""
    tuning.forget()
    _prepared.cache_clear()


@lru_cache(CACHE_SIZE)
def _prepared(plan: Plan, device: str, setting: Setting | None) -> list[Launcher]:
    """Everything about a plan's launches that does not change from call to call."""
    for side in (plan.walk.source, plan.walk.target, *plan.walk.tracks):
        if not side.aligned_to(1):
            raise ValueError(f"a GPU cannot reach {side.element.size}-byte items at an address of {side.phase} mod 16")
    index = gpu_index(device)
    # Triton loads a kernel onto the current device.
    with require("torch").cuda.device(index):
        return [_launcher(part, device, setting or tuning.setting_for(part, index)) for part in plan.parts]


def _launcher(plan: Plan, device: str, setting: Setting) -> Launcher:
    card = internals.active_driver().get_current_target()
    launch = launch_for(plan, has_native_float8(card), setting)
    compiled, arguments = compiled_for(launch.variant, card, device), launch.arguments(0, 0, ())
    fixed = *arguments[-3:], *launch.variant.constants
    run = internals.launcher_for(compiled, launch.grid, gpu_index(device), arguments[:2], fixed)
    if launch.rest is None:
        return run
    return lambda source, target, extras: run(source, target, *launch.arguments(source, target, extras)[2:4])
