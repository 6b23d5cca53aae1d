"""What `tritensor run` does inside the script's process, which needs none of the command line's libraries."""

import sys
from typing import TYPE_CHECKING

from tritensor._accelerate.acceleration import Acceleration, accelerate
from tritensor._arrays.devices import has_gpu

if TYPE_CHECKING:
    from tritensor._accelerate.steps import StepComparison


class Runner:
    """A `bootstrap.Watcher`. Of the ranks of a job, all but one are `brief`."""

    def __init__(self, device: str, min_bytes: int | None, race: bool | None, compare: bool, brief: bool) -> None:
        self._device, self._min_bytes, self._race, self._compare, self._brief = device, min_bytes, race, compare, brief
        self._acceleration: Acceleration | None = None
        self._comparison: StepComparison | None = None

    def watch_torch(self) -> None:
        self._acceleration = accelerate(device=self._device, min_bytes=self._min_bytes, race=self._race)
        if self._compare:
            from tritensor._accelerate.steps import StepComparison

            self._comparison = StepComparison(self._acceleration._run)

    def can_report(self) -> bool:
        return True

    def report(self, early_end: str | None) -> None:
        if self._acceleration is None:
            lines = ["tritensor took none of torch's calls: the script did not import torch."]
            lines += ["--compare saw no optimizer step."] if self._compare else []
        else:
            self._acceleration.stop()
            run = self._acceleration._run
            lines = [run.headline() if self._brief else run.account()]
            if not (run.taken or run.left or self._device == "cpu" or has_gpu()):
                lines = ["tritensor took none of torch's calls: there is no GPU."]
            lines += [self._comparison.finish()] if self._comparison else []
        print("\n".join(lines), file=sys.stderr)
