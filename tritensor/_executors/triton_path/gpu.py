"""Launching on a GPU: the only code that needs one."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from tritensor._arrays.devices import gpu_index
from tritensor._arrays.operand import Operand
from tritensor._executors.base import Executor
from tritensor._executors.triton_path.internals import active_driver
from tritensor._executors.triton_path.launch import Launch, launch_for
from tritensor._executors.triton_path.targets import compiled_for, has_native_float8
from tritensor._optional import require
from tritensor._plan.forms import CACHE_SIZE
from tritensor._plan.planner import Plan


class GpuExecutor(Executor):
    def run(self, plan: Plan, source: Operand, target: Operand, flag: Operand | None = None) -> None:
        driver, index = active_driver(), gpu_index(target.device)
        # Triton loads and launches on the current device, whichever one the memory is on.
        if driver.get_current_device() != index:
            with require("torch").cuda.device(index):
                return self.run(plan, source, target, flag)
        launch, runner = _prepared(plan, target.device)
        runner(
            *launch.arguments(source, target, flag), *launch.variant.constants, stream=driver.get_current_stream(index)
        )


@lru_cache(CACHE_SIZE)
def _prepared(plan: Plan, device: str) -> tuple[Launch, Callable[..., Any]]:
    for side in (plan.walk.source, plan.walk.target):
        if not side.aligned_to(1):
            raise ValueError(f"a GPU cannot reach {side.element.size}-byte items at an address of {side.phase} mod 16")
    target = active_driver().get_current_target()
    launch = launch_for(plan, has_native_float8(target))
    return launch, compiled_for(launch.variant, target, device)[launch.grid]
