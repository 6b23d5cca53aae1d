"""The `tritensor` command."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from pydantic import ByteSize, TypeAdapter, ValidationError
from rich.console import Console
from rich.progress import Progress

import tritensor as tt
from tritensor._optional import require
from tritensor._plan.elements import ELEMENTS
from tritensor.perf import results, tables, tuner
from tritensor.perf.machines import Machine, machine_for
from tritensor.perf.peers import PEERS
from tritensor.perf.sweeping import Record, measure, runs_of
from tritensor.perf.workloads import select

FILE = click.Path(dir_okay=False, path_type=Path)


def _chooses_workloads(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--name", "-k", default="", help="Only names that hold this text, or match this glob.")(
        command
    )
    command = click.option("--group", "-g", default="", help="Only this group.")(command)
    return click.argument("workloads", nargs=-1)(command)


def _sizes(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> list[int]:
    try:
        return [int(TypeAdapter(ByteSize).validate_python(text)) for text in texts]
    except ValidationError as error:
        raise click.BadParameter(f"{error.errors()[0]['input']!r} is no size; write it like 500kB or 64MiB") from None


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(tt.__version__, prog_name="tritensor")
def main() -> None:
    """Measure, explain and tune tritensor's kernels.

    Each command takes WORKLOADS: built-in groups (basic, real, small, equal, fused, compare),
    built-in names, or JSON files of your own. With none, it takes every built-in workload.
    """
    # Names are the user's, and a terminal that cannot show one should not lose the table.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]


@main.command()
@_chooses_workloads
@click.option(
    "--size",
    "sizes",
    multiple=True,
    callback=_sizes,
    metavar="BYTES",
    help="Resize to this traffic, such as 64MiB. Repeatable.",
)
@click.option(
    "--dtype",
    "dtypes",
    multiple=True,
    type=click.Choice(list(ELEMENTS)),
    metavar="DTYPE",
    help="Run in this dtype, with no cast. Repeatable.",
)
@click.option(
    "--peer",
    "peers",
    multiple=True,
    type=click.Choice(list(PEERS)),
    help="Repeatable. Default: all installed but compile.",
)
@click.option("--device", help="cpu, cuda or cuda:N. Default: the GPU if there is one.")
@click.option("--json", "json_path", type=FILE, help="Write the records here.")
@click.option("--csv", "csv_path", type=FILE, help="Write the records here.")
@click.option("--plots", type=click.Path(file_okay=False, path_type=Path), help="Write two plots into this folder.")
def bench(
    workloads: tuple[str, ...],
    group: str,
    name: str,
    sizes: list[int],
    dtypes: tuple[str, ...],
    peers: tuple[str, ...],
    device: str | None,
    json_path: Path | None,
    csv_path: Path | None,
    plots: Path | None,
) -> None:
    """Check and time WORKLOADS beside a plain copy and other libraries."""
    with _plain_errors():
        chosen, machine = select(workloads or None, group=group, name=name), machine_for(device)
        runs, peers = runs_of(chosen, machine, sizes, dtypes), machine.choose_peers(peers or None)
        files = [
            (path, write) for path, write in ((json_path, results.write_json), (csv_path, results.write_csv)) if path
        ]
        _check_outputs([path for path, _ in files], plots, workloads)
        facts = _introduce(machine)
        if machine.most_traffic and not sizes:
            click.echo(f"Larger workloads are shrunk to about {machine.most_traffic // 2**20} MiB read and written.")

        records: list[Record] = []
        try:
            with _progress(len(runs)) as advance:
                for run in runs:
                    records.append(measure(run, machine, peers))
                    # After every workload, so that a run that is cut short keeps what it has.
                    for path, write in files:
                        write(path, facts, records)
                    advance()
        finally:
            if records:
                _show(tables.sweep_table(records))
            if any(record["peak_bytes"] is not None for record in records):
                _show(tables.memory_table(records))
            if plots:
                from tritensor.perf.plots import write_plots

                write_plots(plots, facts, records)
    _finish(records, "note")


@main.command()
@_chooses_workloads
@click.option("--target", help="sm_80, sm_90, gfx942, ... Default: the GPU if there is one, else sm_90.")
def explain(workloads: tuple[str, ...], group: str, name: str, target: str | None) -> None:
    """Show the kernel that each of WORKLOADS gets, and why. Needs no GPU."""
    with _plain_errors():
        for workload in select(workloads or None, group=group, name=name):
            function, arguments, options = workload.case().dry_call()
            click.echo(f"{workload.name}: {tt.explain(function, *arguments, target=target, **options)}\n")


@main.command()
@_chooses_workloads
@click.option("--device", help="cuda or cuda:N. Default: the current GPU.")
def tune(workloads: tuple[str, ...], group: str, name: str, device: str | None) -> None:
    """Find the fastest kernel settings for WORKLOADS on this GPU, and store them for later processes."""
    with _plain_errors():
        chosen, machine = select(workloads or None, group=group, name=name), tuner.gpu_machine(device)
        _introduce(machine)
        with _progress(len(chosen)) as advance:
            records = tuner.tune_on(machine, chosen, advance)
    from tritensor._triton.tuning import tuning_path

    _show(tables.tuning_table(records))
    click.echo(f"Stored in {tuning_path()}")
    _finish([record | {"rejected": "; ".join(record["rejected"])} for record in records], "rejected")


def _check_outputs(files: list[Path], plots: Path | None, inputs: tuple[str, ...]) -> None:
    """Before anything is timed."""
    if plots:
        require("matplotlib")
    taken = {Path(source).resolve() for source in inputs if os.path.isfile(source)}
    for file in files:
        if file.resolve() in taken:
            raise ValueError(f"{file} is already an input or an output of this run; choose another path")
        taken.add(file.resolve())
    for folder in [*(file.parent for file in files), *([plots] if plots else [])]:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise ValueError(f"cannot write to {folder}")


def _introduce(machine: Machine) -> dict[str, str]:
    facts = machine.facts()
    path = "CPU, with the NumPy path" if machine.device == "cpu" else f"GPU {machine.device}, with the Triton kernels"
    click.echo(f"Running on the {path}: {machine.name}")
    click.echo(", ".join(f"{key} {value}" for key, value in facts.items() if key not in ("device", "machine")))
    return facts


def _show(table: Any) -> None:
    console = Console()
    # In a log or a pipe there is no edge to fold at.
    (console if console.is_terminal else Console(width=200)).print(table)


def _finish(records: list[Record], remarks: str) -> None:
    for record in records:
        for remark in filter(None, (record["error"], record[remarks])):
            click.echo(f"{record['name']}: {remark}", err=True)
    if any(record["error"] for record in records):
        raise SystemExit(1)


@contextmanager
def _progress(total: int) -> Iterator[Callable[[], None]]:
    with Progress(console=Console(stderr=True), auto_refresh=False) as progress:
        task = progress.add_task("Timing", total=total)
        # Redrawn only between workloads: a refresh thread would disturb the timings.
        yield lambda: progress.update(task, advance=1, refresh=True)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, ImportError, OSError, MemoryError, tuner.NoGpu) as error:
        raise click.ClickException(str(error)) from None
