"""The NumPy executor."""

import numpy as np

from tritensor._arrays.operand import Operand
from tritensor._executors.base import Executor
from tritensor._executors.numpy_path.blocks import block_shape, blocks
from tritensor._executors.numpy_path.comparison import same
from tritensor._executors.numpy_path.copying import move_for
from tritensor._plan.planner import Plan


class NumpyExecutor(Executor):
    def run(self, plan: Plan, source: Operand, target: Operand, flag: Operand | None = None) -> None:
        walk, rule = plan.walk, plan.rule
        shape, source_strides, target_strides = zip(*reversed(walk.axes), strict=True)
        elements = walk.source.element, walk.target.element
        first = source.ndarray_at(walk.source.start, shape, source_strides, elements[0])
        second = target.ndarray_at(walk.target.start, shape, target_strides, elements[1])
        # Overflow and NaN have defined results here, so they are no cause for a warning.
        with np.errstate(all="ignore"):
            if rule is None or flag is None:
                move_for(plan)(second, first)
            else:
                cuts = blocks(shape, block_shape(walk.axes, walk.item_bytes))
                flag.ndarray()[...] = all(same(first[cut], second[cut], elements, rule) for cut in cuts)
