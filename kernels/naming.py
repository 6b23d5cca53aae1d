"""The names under which kernels show in a profiler."""

from collections.abc import Callable
from typing import Any


def named(task: str) -> Callable[[Any], str]:
    return lambda variant: f"tritensor_{task}_{variant.constants['PATTERN'].__name__}"
