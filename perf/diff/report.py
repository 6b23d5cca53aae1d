"""What `tritensor diff` prints, for people and for programs."""

import json
import math
from collections import Counter
from functools import partial
from typing import NamedTuple

from tritensor._comparing.reports import Comparison, StateComparison, headline, kinds_of, prefix_hint, printable, table
from tritensor.perf.diff.checkpoints import Checkpoint

VERSION = 1


class Diff(NamedTuple):
    actual: Checkpoint
    expected: Checkpoint
    names: list[str]  # of every leaf, in the expected checkpoint's order
    report: StateComparison


def as_text(diff: Diff) -> str:
    report = diff.report
    kinds = kinds_of(report)
    counts = ", ".join(f"{count:,} {_phrase(kind)}" for kind, count in Counter(kinds.values()).items())
    lines = [f"{headline(report)}: {counts}" if kinds else headline(report)]
    if unread := [*diff.actual.unread, *diff.expected.unread]:
        lines.append(printable(f"Not read: {', '.join(map(str, unread[:6]))}" + ", ..." * (len(unread) > 6)))
    if hint := prefix_hint(report):
        lines.append(f"{hint}; see --strip-prefix")
    if kinds:
        lines += ["", table(report, sorted(kinds, key=partial(_severity, report), reverse=True))]
    return "\n".join(lines)


def as_json(diff: Diff) -> str:
    report, kinds = diff.report, kinds_of(diff.report)
    leaves = [
        {"name": name, "difference": kinds.get(name), "detail": report._details.get(name)}
        | (_figures(report.comparisons[name]) if name in report.comparisons else {})
        for name in diff.names
    ]
    sides = {"actual": diff.actual, "expected": diff.expected}
    files = {key: {"files": [*map(str, side.files)], "unread": [*map(str, side.unread)]} for key, side in sides.items()}
    return json.dumps({"version": VERSION, "close": bool(report), **files, "leaves": leaves}, indent=1)


def _phrase(kind: str) -> str:
    return kind if kind in ("missing", "unexpected") else f"in {kind}"


def _severity(report: StateComparison, name: str) -> tuple[int, float]:
    """Arrays lead: first those with a stray NaN or infinity, then by their error. Unpaired names come last."""
    if (found := report.comparisons.get(name)) is None:
        return int(name in report.differences), 0.0
    return 2 + found._non_finite, found.max_abs_error if found.norm_error is None else found.norm_error


def _figures(found: Comparison) -> dict[str, object]:
    """JSON has no number for infinity, so that is the string "Infinity"."""
    figures = {name: value for name, value in vars(found).items() if not name.startswith("_")}
    return {name: "Infinity" if value == math.inf else value for name, value in figures.items()}
