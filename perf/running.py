"""`tritensor run`."""

import os
import sys

import click

import tritensor as tt
from tritensor._arrays.devices import has_gpu
from tritensor.perf.scripts import SCRIPT_SETTINGS, find_script, takes_a_script
from tritensor.perf.terminal import as_bytes, plain_errors


@click.command("run", context_settings=SCRIPT_SETTINGS)
@click.option("--device", default="cuda", help="cuda, cuda:N, or cpu for testing. Default: every GPU.")
@click.option("--min-bytes", type=as_bytes, metavar="BYTES", help="The smallest move to take. Default: 8MiB.")
@takes_a_script
def run_script(device: str, min_bytes: int | None, module: bool, script: str, arguments: tuple[str, ...]) -> None:
    """Run SCRIPT as python would, with torch's strided copies, flips, rolls and joins sent to tritensor.

    No result changes, and the exit status is SCRIPT's own.
    """
    found, process, stderr = find_script(script, arguments, module), os.getpid(), sys.stderr
    with plain_errors():
        run = tt.accelerate(device=device, min_bytes=min_bytes)
    with run:
        status = found.run()
    # A child that the script forked comes back through here too, and the script may have closed the stream.
    if os.getpid() == process and not stderr.closed:
        counts = ", ".join(f"{count} {op}" for op, count in run.taken.items())
        detail = counts or ("`tritensor record` says why" if device == "cpu" or has_gpu() else "there is no GPU")
        click.echo(f"tritensor took {sum(run.taken.values()) or 'none'} of torch's calls: {detail}.", file=stderr)
    sys.exit(status)
