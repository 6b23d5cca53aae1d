"""The `tritensor` command."""

import json
import os
import reprlib
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from itertools import filterfalse
from pathlib import Path
from typing import Any

import click
from pydantic import ByteSize, TypeAdapter, ValidationError
from rich.console import Console
from rich.progress import Progress

import tritensor as tt
from tritensor._files import is_stream, write_atomically
from tritensor._optional import require
from tritensor._plan.elements import ELEMENTS
from tritensor.perf import explaining, results, tables, tuner
from tritensor.perf.machines import Machine, machine_for
from tritensor.perf.peers import PEERS
from tritensor.perf.sweeping import Record, measure, runs_of
from tritensor.perf.workloads import select

FILE = click.Path(dir_okay=False, readable=False, path_type=Path)


def _chooses_workloads(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--name", "-k", default="", help="Only names that hold this text, or match this glob.")(
        command
    )
    command = click.option("--group", "-g", default="", help="Only this group.")(command)
    return click.argument("workloads", nargs=-1)(command)


def _sizes(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> list[int]:
    sizes = []
    for text in texts:
        try:
            sizes.append(int(TypeAdapter(ByteSize).validate_python(text)))
        except (ValidationError, OverflowError):
            raise click.BadParameter(f"{reprlib.repr(text)} is no size; write it like 500kB or 64MiB") from None
    return sizes


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(tt.__version__, prog_name="tritensor")
def main() -> None:
    """Measure, explain and tune tritensor's kernels.

    WORKLOADS are built-in groups or names, which `tritensor list` shows, or JSON files of your own.
    With none, a command takes every built-in workload.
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
    with _plain_errors(), ExitStack() as stack:
        chosen, machine = select(workloads or None, group=group, name=name), machine_for(device)
        runs, peers = runs_of(chosen, machine, sizes, dtypes), machine.choose_peers(peers or None)
        outputs = [(path, text) for path, text in ((json_path, results.as_json), (csv_path, results.as_csv)) if path]
        stack.enter_context(_writing_to([path for path, _ in outputs], workloads))
        if plots:
            require("matplotlib")
            _make_folder(plots)
        facts = _introduce(machine)
        if machine.most_traffic and not sizes:
            click.echo(f"Larger workloads are shrunk to about {machine.most_traffic // 2**20} MiB read and written.")

        records: list[Record] = []

        def write(streams: bool) -> None:
            for path, text in outputs:
                if is_stream(path) == streams:
                    write_atomically(path, text(facts, records).encode())

        try:
            with _progress(len(runs)) as advance:
                for run in runs:
                    records.append(measure(run, machine, peers))
                    # After every workload, so that a run that is cut short keeps what it has.
                    write(streams=False)
                    advance()
        finally:
            if records:
                _show(tables.sweep_table(records))
                # A stream cannot be rewritten, so it gets the records once.
                write(streams=True)
            if any(record["peak_bytes"] is not None for record in records):
                _show(tables.memory_table(records))
            if plots:
                from tritensor.perf.plots import write_plots

                write_plots(plots, facts, records)
    _finish(records)


@main.command()
@_chooses_workloads
@click.option("--target", help="sm_80, sm_90, gfx942, ... Default: the GPU if there is one, else sm_90.")
@click.option("--detail", is_flag=True, help="Each launch in full, with the reason for its pattern.")
@click.option("--json", "as_json", is_flag=True, help="Print the records as JSON, in place of the table.")
def explain(workloads: tuple[str, ...], group: str, name: str, target: str | None, detail: bool, as_json: bool) -> None:
    """Show the kernel that each of WORKLOADS gets. Needs no GPU."""
    with _plain_errors():
        chosen, records = select(workloads or None, group=group, name=name), []
        explaining.check_target(target)
        with _progress(len(chosen), "Compiling") as advance:
            for workload in chosen:
                records.append(explaining.explain_workload(workload, target))
                advance()
    if as_json:
        click.echo(json.dumps({"version": explaining.VERSION, "records": records}, indent=1))
    elif detail:
        click.echo("\n\n".join(f"{record['name']}: {record['report'] or 'failed'}" for record in records))
    else:
        _show(tables.kernel_table(records))
    _finish(records)


@main.command("list")
@_chooses_workloads
def list_workloads(workloads: tuple[str, ...], group: str, name: str) -> None:
    """List WORKLOADS, or all that are built in."""
    with _plain_errors():
        _show(tables.workload_table(select(workloads or None, group=group, name=name)))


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


@contextmanager
def _writing_to(outputs: list[Path], inputs: tuple[str, ...]) -> Iterator[None]:
    """Checks the outputs before any work is done. If one is standard output, the tables go to standard error."""
    taken = {Path(source).resolve() for source in inputs if os.path.isfile(source)}
    for file in filterfalse(is_stream, outputs):
        if file.resolve() in taken:
            raise ValueError(f"{file} is already an input or an output of this run; choose another path")
        taken.add(file.resolve())
        _make_folder(file.resolve().parent)
    for stream in filter(is_stream, outputs):
        if not os.access(stream, os.W_OK):
            raise ValueError(f"cannot write to {stream}")
    printed = any(is_stream(path) and os.path.samestat(path.stat(), os.fstat(1)) for path in outputs)
    with redirect_stdout(sys.stderr if printed else sys.stdout):
        yield


def _make_folder(folder: Path) -> None:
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


def _finish(records: list[Record], remarks: str = "note") -> None:
    for record in records:
        for remark in filter(None, (record["error"], record.get(remarks))):
            click.echo(f"{record['name']}: {remark}", err=True)
    if any(record["error"] for record in records):
        raise SystemExit(1)


@contextmanager
def _progress(total: int, doing: str = "Timing") -> Iterator[Callable[[], None]]:
    console = Console(stderr=True)
    with Progress(console=console, auto_refresh=False, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(doing, total=total)
        # Redrawn only between workloads: a refresh thread would disturb the timings.
        yield lambda: progress.update(task, advance=1, refresh=True)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, ImportError, OSError, MemoryError, tuner.NoGpu) as error:
        raise click.ClickException(str(error)) from None
