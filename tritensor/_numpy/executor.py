"""The NumPy executor."""

from typing import Any

import numpy as np

from tritensor._arrays.dtypes import NUMPY_DTYPES
from tritensor._arrays.operand import Operand
from tritensor._executors.base import Executor
from tritensor._numpy.blocks import Array
from tritensor._numpy.compare import add_differences
from tritensor._numpy.copying import move_for, run_moves
from tritensor._numpy.equal import all_equal
from tritensor._numpy.fingerprint import add_sums
from tritensor._numpy.samples import move_wanted
from tritensor._numpy.swap import swap
from tritensor._plan.plans import Plan
from tritensor._plan.tasks import Compare, Copy, Equal, Fingerprint, Swap
from tritensor._plan.walk import Walk


class NumpyExecutor(Executor):
    def run(self, plan: Plan, source: Operand, target: Operand, extras: tuple[Any, ...] = ()) -> None:
        walk, task = plan.walk, plan.task
        first, second = _walked(walk, 0, source), _walked(walk, 1, target)
        # Overflow and NaN have defined results here, so they are no cause for a warning.
        with np.errstate(all="ignore"):
            match task:
                case Copy():
                    _copy(plan, task, first, second, extras)
                case Swap():
                    swap(walk, first, second)
                case Equal():
                    extras[0].ndarray()[...] = all_equal(walk, task, first, second)
                case Compare():
                    add_differences(walk, task, first, second, extras[0].ndarray(), *extras[1:])
                case Fingerprint():
                    add_sums(walk, task, first, extras[0].ndarray())
        if plan.rest:
            self.run(plan.rest, source, target, extras)


def _walked(walk: Walk, place: int, operand: Operand) -> Array:
    """The source, the target or a track, with the walk's axes as its dims."""
    side = (walk.source, walk.target, *walk.tracks)[place]
    shape, strides = zip(*[(axis.size, axis.strides[place]) for axis in reversed(walk.axes)], strict=True)
    return operand.ndarray_at(side.start, shape, strides, side.element)


def _copy(plan: Plan, task: Copy, source: Array, target: Array, extras: tuple[Any, ...]) -> None:
    walk, terms = plan.walk, []
    for term in task.terms:
        if term.element:
            terms.append(_walked(walk, 2 + term.track, extras[term.extra]))
        elif task.work:
            terms.append(np.broadcast_to(np.array(extras[term.extra], NUMPY_DTYPES[task.work.name]), source.shape))
    if task.wanted is None:
        run_moves([(move_for(walk, task), (target, source, *terms))])
    else:
        move_wanted(move_for(walk, task), _walked(walk, -1, extras[-1]), task.wanted, target, source, *terms)
