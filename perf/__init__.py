"""Measuring and tuning: `sweep` and `tune`, which the `tritensor` command also runs."""

from tritensor.perf.sweeping import sweep
from tritensor.perf.tuner import tune

__all__ = ["sweep", "tune"]
