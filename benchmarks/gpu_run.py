"""Everything that needs a GPU, most important first, in under nine minutes and with no network.

Each step writes its own log and results as it goes. A step that fails or runs out of time does not stop the rest.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import click

SECONDS = 520
# For an interrupted step to write what it has.
GRACE_SECONDS = 5
NEEDED = "torch triton ml_dtypes rich pydantic cpuinfo platformdirs filelock matplotlib pytest xdist hypothesis"


class Step(NamedTuple):
    name: str
    share: float  # of the time that is left, against the steps after it
    command: list[str]


def steps(out: Path, rehearse: bool) -> list[Step]:
    """A rehearsal runs the same commands on the interpreter and the CPU, over one small workload."""
    pytest = [sys.executable, "-m", "pytest", "-q", *(["-k", "interpreter and odd"] if rehearse else ["-m", "gpu"])]
    command_line = [sys.executable, "-m", "tritensor.perf"]
    workloads = ["cube_100_dim2"] if rehearse else ["basic", "real", "equal", "fused", "compare", "small"]
    peers = ["copy", "torch", "compile", "assert_close", *(["cupy"] if find_spec("cupy") and not rehearse else [])]
    sizes = [f"--size={size}MiB" for size in ((1, 4) if rehearse else (1, 8, 64, 512))]

    def bench(name: str, *arguments: str) -> list[str]:
        files = [f"--json={out / name}.json", f"--csv={out / name}.csv", f"--plots={out / name}"]
        return [*command_line, "bench", *arguments, *files]

    return [
        Step("tests", 120, [*pytest, "-n", "auto"]),
        Step("defaults", 60, bench("defaults", *workloads)),
        Step("sanitizer", 50, ["compute-sanitizer", "--error-exitcode=1", *pytest, "tests/kernels/test_patterns.py"]),
        Step("tune", 110, [*command_line, "tune", *workloads]),
        Step("tuned", 150, bench("tuned", *workloads, *(f"--peer={peer}" for peer in peers))),
        Step("sizes", 30, bench("sizes", workloads[0], *sizes)),
    ]


def run_steps(todo: list[Step], out: Path, seconds: float) -> dict[str, str]:
    deadline, outcomes = time.monotonic() + seconds, {}
    for place, step in enumerate(todo):
        start = time.monotonic()
        limit = (deadline - start) * step.share / sum(later.share for later in todo[place:])
        outcomes[step.name] = _run(step, out, limit)
        line = f"{step.name}: {outcomes[step.name]} after {time.monotonic() - start:.0f} s"
        click.echo(line)
        with (out / "summary.txt").open("a" if place else "w") as summary:
            print(line, file=summary)
    return outcomes


def _run(step: Step, out: Path, limit: float) -> str:
    if not shutil.which(step.command[0]):
        return f"skipped (no {step.command[0]})"
    environment = {
        **os.environ,
        "PYTHONUNBUFFERED": "1",
        # On a GPU, most random examples cost a compilation.
        "TRITENSOR_EXAMPLES": "30",
        # A file of this run's own, so that the first sweep measures the defaults.
        "TRITENSOR_TUNING_FILE": str(out / "tuning.json"),
    }
    if step.name == "sanitizer":
        # In torch's pool, an access past one tensor would land in another and go unseen.
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    with (out / f"{step.name}.log").open("w") as log:
        process = subprocess.Popen(step.command, stdout=log, stderr=log, env=environment, start_new_session=True)
        try:
            return "failed" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            return "out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@click.command(help=__doc__)
@click.argument("out", type=click.Path(file_okay=False, path_type=Path, resolve_path=True))
@click.option("--rehearse", is_flag=True, help="Try the steps with no GPU. Tuning then fails, as it should.")
def main(out: Path, rehearse: bool) -> None:
    missing = [name for name in NEEDED.split() if not find_spec(name)]
    if missing:
        raise click.ClickException(f"cannot import {', '.join(missing)}; first: pip install -e '.[gpu,plot,test]'")
    from tritensor._arrays.devices import has_gpu

    if not (rehearse or has_gpu()):
        raise click.ClickException("torch sees no GPU; `make rehearse-gpu` tries the steps without one")
    if (out / "tuning.json").exists():
        raise click.ClickException(f"{out} holds an earlier run; choose another folder with OUT=...")
    out.mkdir(parents=True, exist_ok=True)
    outcomes = run_steps(steps(out, rehearse), out, SECONDS)
    click.echo(f"Logs and results are in {out}")
    if rehearse and not has_gpu():
        del outcomes["tune"]
    sys.exit(any(outcome in ("failed", "out of time") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
