"""`tritensor record`."""

import os
import signal
import sys
from pathlib import Path
from types import FrameType

import click

from tritensor._files import is_stream
from tritensor.perf.recording.recording import DEFAULT_MIN_BYTES, Recording, record
from tritensor.perf.scripts import SCRIPT_SETTINGS, find_script, takes_a_script
from tritensor.perf.terminal import FILE, as_bytes, check_outputs, plain_errors, show, tables_beside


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
    """Run SCRIPT as python would, and list its moves by bytes. Needs no GPU.

    The list is made even if SCRIPT raises or is interrupted, and the exit status is its own.
    """
    found, rank, process = find_script(script, arguments, module), _rank(), os.getpid()
    if output and rank and not is_stream(output):
        output = output.with_stem(f"{output.stem}.rank{rank}")
    # The script may change the working directory, or the streams.
    path, streams = output and output.absolute(), (sys.stdout, sys.stderr)

    def finish(recording: Recording) -> None:
        # A child that the script forked comes back through here too.
        if os.getpid() != process:
            return
        sys.stdout, sys.stderr = streams
        with plain_errors(), tables_beside([path] if path else []):
            try:
                if path:
                    recording.save(path)
            finally:
                if not rank:
                    show(recording)
            if output:
                click.echo(f"Wrote {output}. `tritensor bench {output}` times its moves beside torch's.")

    def terminate(number: int, frame: FrameType | None) -> None:
        """torchrun and job schedulers stop a process with SIGTERM, which would leave no record."""
        signal.signal(number, signal.SIG_DFL)
        try:
            finish(recording)
        finally:
            signal.raise_signal(number)

    with plain_errors():
        check_outputs([path] if path else [], (script,))
    with record(min_bytes=min_bytes) as recording:
        before = signal.signal(signal.SIGTERM, terminate)
        status = found.run()
    try:
        finish(recording)
    except click.ClickException as error:
        error.show()
        status = status or error.exit_code
    finally:
        signal.signal(signal.SIGTERM, before)
    sys.exit(status)


def _rank() -> int:
    """As torchrun and its like give it."""
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0
