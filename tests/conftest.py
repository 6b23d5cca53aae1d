import contextlib
import os
import random
import signal
from collections import defaultdict

import pytest
import torch
import triton
from hypothesis import HealthCheck, is_hypothesis_test, settings

import tritensor as tt
from tests import as_on_a_gpu
from tests.helpers import Path, forget_plans
from tests.ptx.launches import as_compiled
from tritensor._numpy import blocks, copying
from tritensor.kernels import schedule

settings.register_profile(
    "tritensor",
    derandomize="TRITENSOR_FRESH_SEED" not in os.environ,
    max_examples=int(os.environ.get("TRITENSOR_EXAMPLES", "30")),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("tritensor")

# Each thread of the NumPy path has temporaries of its own, and the tests' bounds on memory are for two.
torch.set_num_threads(min(torch.get_num_threads(), 2))

# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# A developer's own tuning must not change which kernels are tested.
os.environ["TRITENSOR_TUNING_FILE"] = os.path.join(os.devnull, "tuning.json")


def pytest_addoption(parser):
    parser.addoption("--as-on-a-gpu", metavar="FOLDER", help=as_on_a_gpu.__doc__)
    parser.addoption("--thinned", action="store_true", help="Run a third of the exhaustive cases of each `long` test.")


def pytest_configure(config):
    if folder := config.getoption("--as-on-a-gpu"):
        config.pluginmanager.register(as_on_a_gpu.Rehearsal(folder))


def pytest_report_header():
    return f"torch {torch.__version__}, Triton {triton.__version__}"


def pytest_itemcollected(item):
    """These files lean on Triton's private API throughout."""
    if item.path.parent.name == "executors" and item.path.stem in ("test_driver", "test_inspection", "test_null_gpu"):
        item.add_marker("every_triton")


def pytest_collection_modifyitems(config, items):
    """Each kernel takes about half a second to compile, so searches over layouts stay off the compiled path."""

    def too_many_kernels(item):
        compiled = hasattr(item, "callspec") and item.callspec.params.get("path") == "compiled"
        return compiled and (item.get_closest_marker("many_kernels") or is_hypothesis_test(item.function))

    items[:] = [item for item in items if not too_many_kernels(item)]
    if config.getoption("--thinned"):
        items[:] = thinned(items)


def thinned(items):
    """The same cases in every run. They are drawn, since every third one could always have the same parameter."""
    cases, left_out = defaultdict(list), set()
    for item in items:
        if item.get_closest_marker("long") and item.get_closest_marker("exhaustive"):
            cases[item.function].append(item)
    for each in cases.values():
        left_out.update(random.Random(0).sample(each, len(each) - round(len(each) / 3)))
    return [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(params=["small", "large"])
def size_class(request, monkeypatch):
    """Gives small arrays the closer-fitting kernels and the NumPy tricks that large ones get."""
    if request.param == "large":
        monkeypatch.setattr(schedule, "_LARGE_TRAFFIC", 0)
        monkeypatch.setattr(copying, "_FEW_ITEMS", 0)
        monkeypatch.setattr(blocks, "_BLOCK_BYTES", 2048)
    forget_plans()
    yield request.param
    forget_plans()


@pytest.fixture(
    params=[
        "numpy",
        "interpreter",
        pytest.param("compiled", marks=pytest.mark.exhaustive),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def path(request):
    """Runs a test on each path. "compiled" is an H100's PTX, run on the CPU by `tests.ptx`."""
    with {"interpreter": tt.interpret, "compiled": as_compiled}.get(request.param, contextlib.nullcontext)():
        yield Path(request.param)


@pytest.fixture
def use_threads(monkeypatch):
    return lambda number: monkeypatch.setattr(torch, "get_num_threads", lambda: number)


@pytest.fixture
def two_threads(use_threads):
    """For a bound on memory, since each thread has temporaries of its own."""
    use_threads(2)


@pytest.fixture
def terms_are_the_target(monkeypatch):
    """A masked lane loads another lane's term and drops it, which the compiled path would report as a race."""
    monkeypatch.setattr("tests.ptx.memory._MOST_WATCHED_BYTES", 0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(scope="session")
def op_db():
    """torch's operator database, by name. It takes seconds to import, so collection must not."""
    with pytest.MonkeyPatch.context() as patch:
        # The import would freeze torch's backend flags for every later test.
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        from torch.testing._internal.common_methods_invocations import op_db
    # It also loads a Hypothesis profile of its own.
    settings.load_profile("tritensor")
    return {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in op_db}


@pytest.fixture
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
