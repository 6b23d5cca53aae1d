"""`tritensor diff` of two cached float32 checkpoints, beside loading both and calling `torch.testing.assert_close`.

Run from the checkout, on Linux: python -m benchmarks.diff_speed [GIGABYTES]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import torch
from rich.console import Console
from rich.table import Table
from safetensors.torch import save_file

_LEAF_SHAPE, _LEAVES_A_GIGABYTE = (1000, 2500), 100
_OURS = "-m", "tritensor", "diff", "--rtol=1e-4", "--atol=1e-5"
_THEIRS = (
    "import sys, torch, safetensors.torch; torch.testing.assert_close(*map({}, sys.argv[1:]), rtol=1e-4, atol=1e-5)"
)
_FORMATS = {"safetensors": (save_file, "safetensors.torch.load_file"), "pt": (torch.save, "torch.load")}


def measure(*arguments: object) -> tuple[float, float]:
    """The seconds that a new Python process takes, and the most anonymous memory that it is seen to hold, in MB."""
    start, most = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            _, _, rest = Path(f"/proc/{process.pid}/status").read_text().partition("RssAnon:")
            most = max(most, int(rest.split()[0]) if rest else 0)
            time.sleep(0.005)
    if process.returncode:
        raise click.ClickException(f"{arguments} failed")
    return time.perf_counter() - start, most * 1024 / 1e6


@click.command(help=__doc__)
@click.argument("gigabytes", default=1.0)
def main(gigabytes: float) -> None:
    expected = {f"layer.{k}": torch.randn(_LEAF_SHAPE) for k in range(round(gigabytes * _LEAVES_A_GIGABYTE))}
    states = {"close": {name: x * (1 + 1e-6) for name, x in expected.items()}, "same": expected, "expected": expected}
    table = Table("format", "files", "diff, s", "MB", "load and assert_close, s", "MB")
    for suffix, (save, load) in _FORMATS.items():
        with tempfile.TemporaryDirectory() as folder:
            for name, state in (states | {"tiny": {"x": torch.zeros(1)}}).items():
                save(state, f"{folder}/{name}.{suffix}")  # type: ignore[operator]
            for pair in (("tiny", "tiny"), ("same", "expected"), ("close", "expected")):
                files = [f"{folder}/{name}.{suffix}" for name in pair]
                best = (min(measure(*each, *files) for _ in range(3)) for each in (_OURS, ("-c", _THEIRS.format(load))))
                table.add_row(suffix, pair[0], *(f"{number:.2f}" for each in best for number in each))
    Console().print(table)


if __name__ == "__main__":
    main()
