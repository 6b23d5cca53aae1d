"""The kernels run on host memory by Triton's interpreter, with every access checked."""

from functools import reduce
from operator import getitem

import numpy as np
from numpy.typing import NDArray

from tritensor._arrays.operand import Operand
from tritensor._executors.base import Extras, KernelExecutor, as_arguments
from tritensor._plan.plans import Plan
from tritensor._triton.internals import interpret_programs
from tritensor._triton.launch import launch_for
from tritensor._triton.targets import DEFAULT_TARGET, has_native_float8, named_target
from tritensor.kernels.schedule import DEFAULT_SETTING, Setting


class InterpreterExecutor(KernelExecutor):
    def __init__(self, target: str = DEFAULT_TARGET, setting: Setting = DEFAULT_SETTING) -> None:
        self._native_float8 = has_native_float8(named_target(target))
        self._setting = setting

    def launch(self, plan: Plan, source: Operand, target: Operand, extras: Extras) -> None:
        launch = launch_for(plan, self._native_float8, self._setting)
        arguments = launch.arguments(source.address, target.address, as_arguments(extras))
        for place, alignment in launch.variant.alignments:
            # The host forgives this, and a GPU would fault.
            if reduce(getitem, place, arguments) % alignment:  # type: ignore[operator]
                raise RuntimeError(f"the plan wrongly claims that pointer {place} is a multiple of {alignment}")
        arrays = [extra for extra in extras if isinstance(extra, Operand)]
        if plan.writes:
            allowed = {"load": [source, *arrays], "store": [target]}
        else:
            allowed = {"load": [source, target, *arrays], "store": arrays}

        def check(kind: str, addresses: NDArray[np.uint64], size: int) -> bool:
            outside = addresses
            for operand in allowed[kind]:
                low, high = operand.address + operand.form.low, operand.address + operand.form.high
                outside = outside[(outside < low) | (outside > high - size)]
            if outside.size:
                raise RuntimeError(f"kernel {launch.schedule.pattern!r} would {kind} out of bounds, at {outside[0]:#x}")
            return True

        interpret_programs(launch.variant, arguments, launch.programs, range(launch.programs), check)
