"""The NumPy executor."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tritensor._arrays.operand import Operand
from tritensor._executors.base import Executor
from tritensor._executors.numpy_path.blocks import blocks
from tritensor._executors.numpy_path.casts import cast, resolve
from tritensor._executors.numpy_path.comparison import same
from tritensor._plan.planner import Plan
from tritensor._plan.walk import Walk


class NumpyExecutor(Executor):
    def run(self, plan: Plan, source: Operand, target: Operand, flag: Operand | None = None) -> None:
        walk = plan.walk
        first, second = _views(walk, source, target)
        elements = walk.source.element, walk.target.element
        # Overflow and NaN have defined results here, so they are no cause for a warning.
        with np.errstate(all="ignore"):
            if plan.rule is not None and flag is not None:
                if not all(same(first[block], second[block], elements, plan.rule) for block in blocks(walk)):
                    flag.ndarray()[...] = False
            elif plan.moves_words:
                for block in blocks(walk):
                    second[block] = first[block]
            else:
                for block in blocks(walk):
                    second[block] = resolve(cast(resolve(first[block], elements[0]), *elements), elements[1])


def _views(walk: Walk, source: Operand, target: Operand) -> tuple[NDArray[Any], NDArray[Any]]:
    shape, source_strides, target_strides = zip(*reversed(walk.axes), strict=True)
    return (
        source.ndarray_at(walk.source.start, shape, source_strides, walk.source.element),
        target.ndarray_at(walk.target.start, shape, target_strides, walk.target.element),
    )
