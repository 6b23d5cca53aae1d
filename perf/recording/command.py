"""`tritensor record`."""

import os
from contextlib import ExitStack
from pathlib import Path

import click

from tritensor._files import is_stream
from tritensor._running.scripts import SCRIPT_SETTINGS, find_script, rank_in_job, takes_a_script
from tritensor._terminal import FILE, as_bytes, check_outputs, plain_errors, show, tables_beside
from tritensor.perf.recording.own_moves import watching_own_calls
from tritensor.perf.recording.recording import DEFAULT_MIN_BYTES, Recording
from tritensor.perf.recording.tally import Tally


@click.command("record", context_settings=SCRIPT_SETTINGS)
@click.option("--output", "-o", type=FILE, help="Write the moves here, for bench, explain and tune.")
@click.option(
    "--min-bytes",
    type=as_bytes,
    default=DEFAULT_MIN_BYTES,
    metavar="BYTES",
    help="The smallest move to list. Default: 1MiB.",
)
@takes_a_script
def record_script(output: Path | None, min_bytes: int, module: bool, script: str, arguments: tuple[str, ...]) -> None:
    """Run SCRIPT as python would, and list its moves by source line. Needs no GPU.

    The list is made even if SCRIPT raises or is interrupted, and the exit status is its own.
    """
    found, rank = find_script(script, arguments, module), rank_in_job()
    if output and rank and not is_stream(output):
        output = output.with_stem(f"{output.stem}.rank{rank}")
    with plain_errors():
        check_outputs([output] if output else [], (script,))
    options = {"output": output and str(output), "folder": os.getcwd(), "min_bytes": min_bytes, "lists": not rank}
    found.start(Recorder, options, reports_on_sigterm=True)


class Recorder:
    """The `bootstrap.Watcher` of this command. `folder` is the working directory, which the script may leave."""

    def __init__(self, output: str | None, folder: str, min_bytes: int, lists: bool) -> None:
        self._output, self._lists = output, lists
        self._path = Path(folder, output) if output else None
        self._tally, self._watching = Tally(min_bytes), ExitStack()
        self._recording = Recording(self._tally)
        self._watching.enter_context(watching_own_calls(self._tally))

    def watch_torch(self) -> None:
        from tritensor.perf.recording.torch_moves import watching_torch

        self._watching.enter_context(watching_torch(self._tally))

    def can_report(self) -> bool:
        """Writes the file a first time. A stream can be written only once."""
        if self._path and not is_stream(self._path) and not self._save(self._path):
            self._path = None
            return False
        return True

    def report(self, early_end: str | None) -> None:
        self._watching.close()
        if early_end:
            self._tally.gaps["end"] = f"The script {early_end}."
        with tables_beside([self._path] if self._path else []):
            is_saved = self._path is not None and self._save(self._path)
            if self._lists:
                show(self._recording)
            if is_saved:
                click.echo(f"Wrote {self._output}. `tritensor bench {self._output}` times its moves beside torch's.")

    def _save(self, path: Path) -> bool:
        try:
            self._recording.save(path)
        except OSError as error:
            click.echo(f"Error: could not write {self._output}: {error}", err=True)
            return False
        return True
