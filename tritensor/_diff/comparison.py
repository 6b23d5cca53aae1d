"""Comparing two checkpoints: pairing their names, judging each pair, and explaining what is left."""

from pathlib import Path
from typing import NamedTuple

from rich.progress import Progress

from tritensor._comparing.criteria import Criterion
from tritensor._comparing.leaves import Verdict
from tritensor._comparing.matching import Matching, match
from tritensor._comparing.reports import StateComparison, kinds_of
from tritensor._comparing.state_comparison import report_of
from tritensor._comparing.states import End
from tritensor._diff.checkpoints import open_checkpoint
from tritensor._diff.files import Checkpoint, about
from tritensor._diff.leaves import loaded, verdict_on, view_of
from tritensor._diff.names import Naming, with_names
from tritensor._diff.values import Candidates, Matches, match_values


class Options(NamedTuple):
    naming: Naming
    criterion: Criterion
    check_dtype: bool
    match_values: bool


class Side(NamedTuple):
    path: Path
    files: list[Path]
    unread: list[Path]  # other checkpoint files in or under the folder, such as an optimizer's beside a model's
    leaves: dict[str, object]  # under the names by which they are paired

    def load(self, name: str) -> object:
        with about(self.path):
            return loaded(self.leaves[name])


class Diff(NamedTuple):
    actual: Side
    expected: Side
    options: Options
    report: StateComparison
    ignored: list[str]
    ties: dict[str, str]  # from a name that one side lacks to the leaf that the other side stores it as
    matches: Matches | None


def compare_checkpoints(actual: Path, expected: Path, options: Options, progress: Progress) -> Diff:
    task = progress.add_task("Opening", total=None)
    (ours, our_unread), (theirs, their_unread) = open_checkpoint(actual, expected), open_checkpoint(expected, actual)
    matching, ignored = _paired(ours, theirs, options.naming)
    first = Side(actual, ours.files, our_unread, matching.actual)
    second = Side(expected, theirs.files, their_unread, matching.expected)

    progress.update(task, description="Comparing", total=sum(_size(second, name) for name in matching.shared))
    verdicts: dict[str, Verdict] = {}
    for name in matching.shared:
        verdicts[name] = verdict_on(name, first.load(name), second.load(name), options.criterion, options.check_dtype)
        progress.advance(task, _size(second, name))

    close = [name for name, verdict in verdicts.items() if not (verdict.kind or name in matching.restructured)]
    ties = _ties(first, second, close) | _ties(second, first, close)
    report = report_of(matching, verdicts | dict.fromkeys(ties, Verdict(None)))
    matches = _matches(first, second, report, options.check_dtype, progress) if options.match_values else None
    return Diff(first, second, options, report, ignored, ties, matches)


def _paired(actual: Checkpoint, expected: Checkpoint, naming: Naming) -> tuple[Matching, list[str]]:
    """And the names that are ignored."""
    stripped, theirs = (with_names(side.ends, naming.stripped, "--strip-prefix") for side in (actual, expected))
    ours = with_names(stripped, naming.renamed, "--rename")
    ignored = [name for name in theirs | ours if naming.ignores(name)]
    for name in ignored:
        ours.pop(name, None)
        theirs.pop(name, None)
    for name, end in theirs.items():
        # The keys that led to a leaf say nothing once it has been renamed.
        if name in ours and ours[name] is not stripped.get(name):
            ours[name] = End(ours[name].value, end.last)
    # The array in a .npy file has no name, and takes that of the only leaf on the other side.
    if len(ours) == len(theirs) == 1 and "" in (*ours, *theirs):
        (one,), (other,), name = ours.values(), theirs.values(), max(*ours, *theirs)
        return match({name: one}, {name: other}, names_only=True), ignored
    return match(ours, theirs, names_only=actual.flat or expected.flat), ignored


def _ties(side: Side, other: Side, close: list[str]) -> dict[str, str]:
    views = {name: view_of(leaf) for name, leaf in side.leaves.items() if name not in other.leaves}
    twins = {view_of(side.leaves[name]): name for name in reversed(close)} if views else {}
    return {name: twins[view] for name, view in views.items() if view is not None and view in twins}


def _matches(actual: Side, expected: Side, report: StateComparison, check_dtype: bool, progress: Progress) -> Matches:
    task = progress.add_task("Matching", total=None)

    def candidates(side: Side) -> Candidates:
        def load(name: str) -> object:
            progress.advance(task, _size(side, name))
            return side.load(name)

        return Candidates([name for name in kinds_of(report) if name in side.leaves], load)

    return match_values(candidates(actual), candidates(expected), check_dtype)


def _size(side: Side, name: str) -> int:
    return getattr(side.leaves[name], "nbytes", 0)
