import contextlib
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import tritensor as tt
from tests.helpers import Path
from tritensor._plan import schedule

# Seeded, unless TRITENSOR_FUZZ asks for that many times as many examples from a fresh seed.
FUZZ = int(os.environ.get("TRITENSOR_FUZZ", "0"))
settings.register_profile(
    "tritensor",
    derandomize=not FUZZ,
    max_examples=150 * (FUZZ or 1),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("tritensor")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(params=["small", "large"])
def size_class(request, monkeypatch):
    """Gives small arrays the closer-fitting kernels that large ones get."""
    if request.param == "large":
        monkeypatch.setattr(schedule, "_LARGE_TRAFFIC", 0)


@pytest.fixture(params=["numpy", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def path(request):
    """Runs a test on each of the three paths."""
    with tt.interpret() if request.param == "interpreter" else contextlib.nullcontext():
        yield Path(request.param)
