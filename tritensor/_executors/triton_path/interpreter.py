"""The kernels run on host memory by Triton's interpreter, with every access checked."""

import numpy as np
from numpy.typing import NDArray

from tritensor._arrays.operand import Operand
from tritensor._executors.base import KernelExecutor
from tritensor._executors.triton_path.internals import interpret_programs
from tritensor._executors.triton_path.launch import launch_for
from tritensor._executors.triton_path.targets import DEFAULT_TARGET, has_native_float8, named_target
from tritensor._plan.planner import Plan
from tritensor._plan.schedule import DEFAULT_SETTING, Setting


class InterpreterExecutor(KernelExecutor):
    def __init__(self, target: str = DEFAULT_TARGET, setting: Setting = DEFAULT_SETTING) -> None:
        self._native_float8 = has_native_float8(named_target(target))
        self._setting = setting

    def launch(self, plan: Plan, source: Operand, target: Operand, flag: Operand | None) -> None:
        launch = launch_for(plan, self._native_float8, self._setting)
        arguments = launch.arguments(source.address, target.address, flag.address if flag else None)
        for pointer, alignment in zip(arguments, launch.variant.alignments, strict=False):
            # The host forgives this, and a GPU would fault.
            if pointer % alignment:
                raise RuntimeError(f"the plan claims that address {pointer:#x} is a multiple of {alignment}")
        allowed = {"load": [source, target, flag] if flag else [source], "store": [flag or target]}

        def check(kind: str, addresses: NDArray[np.uint64], size: int) -> bool:
            outside = addresses
            for operand in allowed[kind]:
                low, high = operand.address + operand.form.low, operand.address + operand.form.high
                outside = outside[(outside < low) | (outside > high - size)]
            if outside.size:
                raise RuntimeError(f"kernel {launch.schedule.pattern!r} would {kind} out of bounds, at {outside[0]:#x}")
            return True

        interpret_programs(launch.variant, arguments, launch.programs, range(launch.programs), check)
