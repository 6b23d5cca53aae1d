"""What `tritensor run` does inside the script's process, which needs none of the command line's libraries."""

import sys

from tritensor._accelerate.acceleration import Acceleration, accelerate
from tritensor._arrays.devices import has_gpu


class Runner:
    """A `perf.bootstrap.Watcher`."""

    def __init__(self, device: str, min_bytes: int | None) -> None:
        self._device, self._min_bytes = device, min_bytes
        self._run: Acceleration | None = None

    def watch_torch(self) -> None:
        self._run = accelerate(device=self._device, min_bytes=self._min_bytes)

    def can_report(self) -> bool:
        return True

    def report(self, early_end: str | None) -> None:
        taken = self._run.taken if self._run else {}
        detail = ", ".join(f"{count} {op}" for op, count in taken.items())
        if not detail:
            detail = "`tritensor record` says why" if self._device == "cpu" or has_gpu() else "there is no GPU"
        print(f"tritensor took {sum(taken.values()) or 'none'} of torch's calls: {detail}.", file=sys.stderr)
