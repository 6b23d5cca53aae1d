"""Measuring and tuning: `record`, `sweep` and `tune`, which the `tritensor` command also runs."""

from tritensor.perf.recording.recording import record
from tritensor.perf.sweeping import sweep
from tritensor.perf.tuner import tune

__all__ = ["record", "sweep", "tune"]
