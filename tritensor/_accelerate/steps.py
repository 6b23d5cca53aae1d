"""`tritensor run --compare`: whole training steps, timed with `accelerate` on and off in turn."""

import weakref
from collections import Counter, deque
from math import sqrt

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tritensor._accelerate import takeover
from tritensor._accelerate.run import Run, duration
from tritensor._accelerate.stopwatch import Stopwatch, stopwatch_for
from tritensor._arrays.devices import is_capturing
from tritensor._arrays.untraced import untraced

# A block's time is that of its median step, so that one which also saves or evaluates does not count.
_BLOCK = 3
_PAIR = 2 * _BLOCK
_FEWEST_PAIRS, _MOST_PAIRS = 3, 200
# The warm-up lasts until a step races nothing. It ends a whole number of pairs after the shortest, so the ranks of a
# job switch at the same steps.
_SHORTEST_WARM_UP, _LONGEST_WARM_UP = 2, 20
# An optimizer that has stood still for this many steps of another is no longer the one that ends a step.
_PATIENCE = 16


class StepComparison:
    """A step lasts from one `step()` of an optimizer to its next, so it includes the loading of its data."""

    def __init__(self, run: Run) -> None:
        self._run, self._is_on = run, True
        self._optimizer: weakref.ref[object] | None = None
        self._steps_of_others = Counter[int]()
        self._steps, self._timed_calls, self._is_warm = 0, 0, False
        self._watch: Stopwatch | None = None
        self._unread: deque[tuple[int, Stopwatch]] = deque()
        self._seconds: dict[int, float] = {}  # by the number of steps before it
        self._hook = register_optimizer_step_post_hook(untraced(lambda optimizer, *call: self._after_step(optimizer)))

    def _after_step(self, optimizer: object) -> None:
        if not self._follows(optimizer) or is_capturing():
            return
        if self._watch:
            self._watch.stop()
            self._unread.append((self._steps, self._watch))
        self._steps += 1
        self._read()
        if not self._is_warm and (self._steps - _SHORTEST_WARM_UP) % _PAIR == 0:
            self._is_warm = self._run.timed_calls == self._timed_calls or self._steps >= _LONGEST_WARM_UP
        self._timed_calls, self._watch = self._run.timed_calls, None
        if self._steps >= _SHORTEST_WARM_UP + _MOST_PAIRS * _PAIR:
            self._switch(True)
        elif self._is_warm:
            self._switch(_is_on_after(self._steps))
            self._watch = stopwatch_for(self._gpu())
            self._watch.start()

    def _follows(self, optimizer: object) -> bool:
        """A model may have several optimizers, and a step is one round of them."""
        followed = self._optimizer and self._optimizer()
        if followed is not optimizer:
            self._steps_of_others[id(optimizer)] += 1
            if followed is not None and self._steps_of_others[id(optimizer)] < _PATIENCE:
                return False
            self._optimizer, self._watch = weakref.ref(optimizer), None
        self._steps_of_others.clear()
        return True

    def _switch(self, on: bool) -> None:
        if on and not self._is_on:
            takeover.start(self._run)
        elif self._is_on and not on:
            # Otherwise a step without it would still pay for its kernels.
            takeover.stop(self._run, even_if_shared=True)
        self._is_on = on

    def _gpu(self) -> int | None:
        device = self._run.device
        if device.type == "cpu" or not torch.cuda.is_initialized():
            return None
        return torch.cuda.current_device() if device.index is None else device.index

    def _read(self) -> None:
        while self._unread and (seconds := self._unread[0][1].seconds()) is not None:
            self._seconds[self._unread.popleft()[0]] = seconds

    def finish(self) -> str:
        self._hook.remove()
        self._read()
        if not self._steps:
            return "--compare saw no optimizer step, so it has nothing to compare. It follows torch.optim's optimizers."
        pairs = np.array(self._pairs())
        if len(pairs) < _FEWEST_PAIRS:
            enough = _LONGEST_WARM_UP + _FEWEST_PAIRS * _PAIR
            return (
                f"--compare saw too few optimizer steps: {self._steps}. It needs up to {enough}, and more are better."
            )
        without, with_it = pairs.mean(axis=0)
        gain = 1 - with_it / without
        doubt = _student(len(pairs) - 1) * np.std(pairs[:, 0] - pairs[:, 1], ddof=1) / sqrt(len(pairs)) / without
        verdict = (
            "It is worth it." if gain > doubt else "It is not worth it." if gain < -doubt else "That may be noise."
        )
        return (
            f"A step takes {duration(without)} without tritensor and {duration(with_it)} with it: "
            f"{abs(gain):.1%} {'less' if gain >= 0 else 'more'}, give or take {doubt:.1%} "
            f"(95% confidence, from {len(pairs) * _PAIR} steps). {verdict}"
        )

    def _pairs(self) -> list[list[float]]:
        """A step's time without and with it, in each pair of neighbouring blocks. Drift cancels within a pair."""
        pairs = []
        for first in range(_SHORTEST_WARM_UP, max(self._seconds, default=0), _PAIR):
            steps = range(first, first + _PAIR)
            if all(step in self._seconds for step in steps):
                blocks = ([self._seconds[step] for step in steps if _is_on_after(step) == on] for on in (False, True))
                pairs.append([float(np.median(block)) for block in blocks])
        return pairs


def _is_on_after(steps: int) -> bool:
    """Off, on, on, off, block by block, so that neither side always comes first."""
    return (steps - _SHORTEST_WARM_UP) // _BLOCK % 4 in (1, 2)


def _student(freedom: int) -> float:
    """The 97.5% point of Student's t, by Fisher's series. It is within 1% from 2 degrees of freedom on."""
    return sum(term / freedom**power for power, term in enumerate((1.960, 2.372, 2.822, 2.556, 1.590)))
