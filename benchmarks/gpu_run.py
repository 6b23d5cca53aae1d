"""Everything that needs a GPU, most important first, in under nine minutes, with no network and nothing installed.

OUT gets summary.txt and details.zip. Both are replaced every few seconds, so a run that is cut short keeps what it
has. A step that fails or runs out of time does not stop the rest.
"""

# Only the standard library may be imported here: the rest can be in wheels that `main` has yet to unpack.
import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from benchmarks import wheels

SECONDS = 520
# For an interrupted step to write what it has.
GRACE_SECONDS = 5
REPORT_EVERY_SECONDS = 3
_OWN = "numpy", "torch", "triton"
_IN_WHEELS = "ml_dtypes click rich pydantic cpuinfo platformdirs filelock pytest xdist hypothesis expecttest"


class Step(NamedTuple):
    name: str
    share: float  # of the time that is left, against the steps after it
    command: list[str]
    lacks: str = ""  # why it cannot run here


def steps(work: Path, rehearse: bool = False) -> list[Step]:
    """A rehearsal runs the same commands on the CPU, at small sizes."""
    python = sys.executable, "-m"
    # Of the machine's own pytest plugins, any might be slow or broken.
    pytest = *python, "pytest", "-q", "-p", "xdist.plugin", "-p", "_hypothesis_pytestplugin", "-p", "no:cacheprovider"
    tests = [*pytest, *(["-k", "interpreter and odd"] if rehearse else ["-m", "gpu and not exhaustive"])]
    workers = f"--numprocesses={0 if rehearse else min(os.cpu_count() or 1, 14)}"
    first, every = ("basic", "real"), ("cube_100_dim2",) if rehearse else ()
    device = f"--device={'cpu' if rehearse else 'cuda'}"
    models = [*python, "benchmarks.models", device, f"--json={work / 'models.json'}", *["--small"] * rehearse]

    def bench(name: str, workloads: tuple[str, ...], *peers: str, mebibytes: tuple[int, ...] = ()) -> list[str]:
        sizes = (f"--size={size}MiB" for size in ((1,) if rehearse else mebibytes))
        plots = [f"--plots={work / name}"] if find_spec("matplotlib") and name != "first" else []
        files = f"--json={work / name}.json", f"--csv={work / name}.csv", *plots
        rivals = (f"--peer={peer}" for peer in peers)
        return [*python, "tritensor", "bench", *workloads, device, *rivals, *sizes, *files]

    sanitizer = ["compute-sanitizer", "--error-exitcode=1", *tests, "tests/kernels/test_patterns.py"]
    return [
        Step("compile", 25, [*python, "benchmarks.precompile", *first]),
        Step("first", 50, bench("first", first, "copy", "torch")),
        Step("tests", 100, [*tests, workers]),
        Step("sanitizer", 40, sanitizer, "" if shutil.which(sanitizer[0]) else sanitizer[0]),
        Step("compile-all", 45, [*python, "benchmarks.precompile", "--every-setting", *every]),
        Step("tune", 60, [*python, "tritensor", "tune", *every], "GPU" if rehearse else ""),
        Step("tuned", 60, bench("tuned", every)),
        Step("models", 70, models, "" if find_spec("torchvision") else "torchvision"),
        Step("sizes", 15, bench("sizes", every or ("basic",), "copy", "torch", mebibytes=(1, 8, 64))),
        Step("inductor", 55, bench("inductor", every or first, "copy", "compile")),
    ]


def run_steps(todo: list[Step], work: Path, seconds: float, report: Callable[[dict[str, str]], None]) -> dict[str, str]:
    """Gives each step's outcome by name. `report` gets those so far, every few seconds and however the run ends."""
    deadline, outcomes = time.monotonic() + seconds, {step.name: "not started" for step in todo}
    try:
        for place, step in enumerate(todo):
            start = time.monotonic()
            limit = (deadline - start) * step.share / sum(later.share for later in todo[place:])
            outcomes[step.name] = "unfinished"
            if step.lacks:
                outcomes[step.name] = f"skipped: no {step.lacks}"
            else:
                outcome = _run(step, work, start + limit, lambda: report(outcomes))
                outcomes[step.name] = f"{outcome} after {time.monotonic() - start:.0f} s"
            print(f"{step.name}: {outcomes[step.name]}", flush=True)
    finally:
        report(outcomes)
    return outcomes


def _run(step: Step, work: Path, deadline: float, meanwhile: Callable[[], None]) -> str:
    environment = os.environ | {
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        # On a GPU, most random examples cost a compilation.
        "TRITENSOR_EXAMPLES": "10",
        # A file of this run's own, so that the first sweep measures the defaults.
        "TRITENSOR_TUNING_FILE": str(work / "tuning.json"),
    }
    if step.name == "sanitizer":
        # In torch's pool, an access past one tensor would land in another and go unseen.
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    with (work / f"{step.name}.log").open("w") as log:
        process = subprocess.Popen(
            step.command, stdout=log, stderr=log, cwd=wheels.ROOT, env=environment, start_new_session=True
        )
    try:
        while time.monotonic() < deadline:
            meanwhile()
            with suppress(subprocess.TimeoutExpired):
                return "failed" if process.wait(min(deadline - time.monotonic(), REPORT_EVERY_SECONDS)) else "passed"
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(GRACE_SECONDS)
        return "out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _make_importable(site: Path) -> None:
    """The checkout and its wheels, for this process and the steps. Exits if something is still missing."""
    wheels.unpack(wheels.FOLDER, site)
    sys.path.insert(0, str(site))
    folders = str(wheels.ROOT), str(site), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    if missing := [name for name in _OWN if not find_spec(name)]:
        sys.exit(f"{sys.executable} has no {', '.join(missing)}; run this with the Python that has torch and Triton")
    # Importing them also finds a wheel that was built for another Python.
    try:
        for name in _IN_WHEELS.split():
            __import__(name)
    except ImportError as error:
        version = ".".join(map(str, sys.version_info[:2]))
        sys.exit(
            f"{error}. On a machine with a network, run `python -m benchmarks.wheels --python {version} "
            f"--machine {os.uname().machine}`, and copy the folder wheels/ with the checkout."
        )


def main() -> None:
    names = [step.name for step in steps(Path())]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_run", description=__doc__)
    parser.add_argument("out", metavar="OUT", type=Path, help="a folder")
    parser.add_argument("--rehearse", action="store_true", help="try the steps on the CPU, at small sizes")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all the steps (default: %(default)s)")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="STEP", help=", ".join(names))
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with tempfile.TemporaryDirectory() as site, tempfile.TemporaryDirectory() as folder:
        _make_importable(Path(site))
        from benchmarks.gpu_report import Report
        from tritensor._arrays.devices import has_gpu

        report = Report(Path(folder), options.out.resolve(), options.rehearse)
        if report.summary.exists():
            sys.exit(f"{options.out} holds an earlier run; choose another folder")
        # Asking torch takes seconds, which NVIDIA's device file can save the first minute.
        if not (options.rehearse or os.path.exists("/dev/nvidiactl") or has_gpu()):
            sys.exit("torch sees no GPU; --rehearse tries the steps without one")
        todo = [step for step in steps(report.work, options.rehearse) if step.name in options.only]
        outcomes = run_steps(todo, report.work, options.seconds, report.write)
    print(report.summary.read_text(encoding="utf-8"))
    sys.exit(not all(outcome.startswith(("passed", "skipped")) for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
