"""The command: its options, the comparison leaf by leaf, and its exit status."""

from collections.abc import Mapping
from pathlib import Path

import click
from rich.console import Console
from rich.progress import DownloadColumn, Progress, SpinnerColumn

from tritensor._comparing.criteria import ZERO, Criterion, criterion_of
from tritensor._comparing.leaves import Verdict, judge
from tritensor._comparing.matching import Matching, match
from tritensor._comparing.reports import printable
from tritensor._comparing.state_comparison import report_of
from tritensor._comparing.states import End, by_name
from tritensor.perf.diff.checkpoints import Checkpoint, about, open_checkpoint
from tritensor.perf.diff.leaves import Deferred
from tritensor.perf.diff.report import Diff, as_json, as_text

_PATH = click.Path(readable=False, path_type=Path)
_LONGEST_ERROR = 1000


class _CouldNotCompare(click.ClickException):
    exit_code = 2


@click.command()
@click.argument("actual", type=_PATH)
@click.argument("expected", type=_PATH)
@click.option("--rtol", type=float, help="The error allowed in an element, relative to the expected one. Default: 0.")
@click.option("--atol", type=float, help="The absolute error allowed on top of that. Default: 0.")
@click.option("--norm-rtol", type=float, help="In place of both: the error allowed in an array's 2-norm, relative.")
@click.option("--strip-prefix", "prefixes", multiple=True, help="Take this off the names on both sides. Repeatable.")
@click.option("--ignore-dtype", is_flag=True, help="Compare the values of arrays whose dtypes differ.")
@click.option("--json", "in_json", is_flag=True, help="Print every leaf as JSON, in place of the report.")
def diff(
    actual: Path,
    expected: Path,
    rtol: float | None,
    atol: float | None,
    norm_rtol: float | None,
    prefixes: tuple[str, ...],
    ignore_dtype: bool,
    in_json: bool,
) -> None:
    """Compare two checkpoints, without loading them into memory.

    Each is a safetensors, torch.save, .npy or .npz file, or a folder or index of shards. No code in them is run.
    The status is 0 if nothing differs, 1 if something does, and 2 if they could not be compared.
    """
    try:
        # A checkpoint does not differ from its own copy, even if it holds a NaN.
        criterion = criterion_of(ZERO if rtol is None else rtol, ZERO if atol is None else atol, norm_rtol, True)
        found = _compare(actual, expected, prefixes, criterion, not ignore_dtype)
        text = as_json(found) if in_json else as_text(found)
    except (Exception, KeyboardInterrupt) as error:
        # Any other way out has status 1, which a script would take for a difference.
        raise _CouldNotCompare(printable(str(error)[:_LONGEST_ERROR]) or type(error).__name__) from None
    click.echo(text)
    raise SystemExit(0 if found.report else 1)


def _compare(actual: Path, expected: Path, prefixes: tuple[str, ...], criterion: Criterion, check_dtype: bool) -> Diff:
    console = Console(stderr=True)
    columns = SpinnerColumn(), *Progress.get_default_columns(), DownloadColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Opening", total=None)
        ours, theirs = open_checkpoint(actual), open_checkpoint(expected)
        matching = _matched(ours, theirs, prefixes)
        sizes = {name: _size(matching.expected[name]) for name in matching.shared}
        progress.update(task, description="Comparing", total=sum(sizes.values()))
        verdicts: dict[str, Verdict] = {}
        for name, size in sizes.items():
            leaves = {name: (_loaded(matching.actual[name], actual), _loaded(matching.expected[name], expected))}
            verdicts |= judge(leaves, criterion, check_dtype)
            del leaves
            progress.advance(task, size)
    return Diff(ours, theirs, list(matching.expected | matching.actual), report_of(matching, verdicts))


def _matched(actual: Checkpoint, expected: Checkpoint, prefixes: tuple[str, ...]) -> Matching:
    ours, theirs = _stripped(actual.ends, prefixes), _stripped(expected.ends, prefixes)
    # The array in a .npy file has no name, and takes that of the only leaf on the other side.
    if len(ours) == len(theirs) == 1 and "" in (*ours, *theirs):
        (one,), (other,), name = ours.values(), theirs.values(), max(*ours, *theirs)
        return match({name: one}, {name: other}, names_only=True)
    return match(ours, theirs, names_only=actual.flat or expected.flat)


def _stripped(ends: Mapping[str, End], prefixes: tuple[str, ...]) -> dict[str, End]:
    """Each name loses the longest prefix that it has."""
    try:
        return by_name((min((name, *map(name.removeprefix, prefixes)), key=len), end) for name, end in ends.items())
    except ValueError as error:
        raise ValueError(f"after --strip-prefix, {str(error).rpartition(';')[0]}") from None


def _size(leaf: object) -> int:
    return getattr(leaf, "nbytes", 0)


def _loaded(leaf: object, source: Path) -> object:
    with about(source):
        return leaf.load() if isinstance(leaf, Deferred) else leaf
