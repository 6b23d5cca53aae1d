"""What `tritensor diff` prints, for people and for programs."""

import json
import math
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from operator import itemgetter

from tritensor._comparing.matching import likely_prefixes
from tritensor._comparing.reports import (
    Comparison,
    StateComparison,
    headline,
    kinds_of,
    prefix_hint,
    printable,
    short_table,
    table,
)
from tritensor._diff.comparison import Diff
from tritensor._diff.names import likely_rename
from tritensor._diff.values import Matches

VERSION = 1

Row = tuple[str, str, str]

_MOST_UNREAD, _MOST_TIES, _MOST_MATCHES, _MOST_CANDIDATES = 50, 8, 24, 2
_INDEX = re.compile(r"\b\d+\b")
# The matches that need a look come first.
_HOWS = "reordered", "transposed", "same"


def as_text(diff: Diff) -> str:
    report, kinds = diff.report, kinds_of(diff.report)
    counts = ", ".join(f"{count:,} {_phrase(kind)}" for kind, count in Counter(kinds.values()).items())
    lines = [f"{headline(report)}: {counts}" if kinds else headline(report)]
    lines += map(printable, (*_notes(diff), *_hints(diff)))
    if diff.matches and kinds:
        lines += _match_lines(diff.matches, sum(name in diff.expected.leaves for name in kinds))
        # Of a name with no partner, the table of matches has said all that there is to say.
        for name, match in diff.matches.found.items():
            if kinds.get(name) == "missing":
                del kinds[name]
            if kinds.get(match.name) == "unexpected":
                del kinds[match.name]
    if kinds:
        lines += ["", table(report, sorted(kinds, key=partial(_severity, report), reverse=True))]
    return "\n".join(lines)


def as_json(diff: Diff) -> str:
    report, kinds, leaves = diff.report, kinds_of(diff.report), []
    for name in diff.expected.leaves | diff.actual.leaves:
        leaf: dict[str, object] = {"name": name, "difference": kinds.get(name), "detail": report._details.get(name)}
        if name in report.comparisons:
            leaf |= _figures(report.comparisons[name])
        if name in diff.ties:
            leaf |= {"detail": _tie(diff, name), "tied": diff.ties[name]}
        if diff.matches and name in diff.matches.found:
            leaf["match"] = diff.matches.found[name]._asdict()
        if diff.matches and name in diff.matches.ambiguous:
            leaf["candidates"] = len(diff.matches.ambiguous[name])
        leaves.append(leaf)
    sides = {"actual": diff.actual, "expected": diff.expected}
    files = {key: {"files": [*map(str, side.files)], "unread": [*map(str, side.unread)]} for key, side in sides.items()}
    document = {"version": VERSION, "close": bool(report), **files, "ignored": diff.ignored, "leaves": leaves}
    return json.dumps(document, indent=1)


def _notes(diff: Diff) -> Iterator[str]:
    """What was not compared."""
    if unread := [*diff.actual.unread, *diff.expected.unread]:
        yield f"Not read: {_listed([*map(str, dict.fromkeys(unread))], _MOST_UNREAD)}"
    if diff.ignored:
        yield f"Ignored: {len(diff.ignored):,} {'leaf' if len(diff.ignored) == 1 else 'leaves'}"
    if diff.ties:
        yield f"Stored once: {_listed([f'{name} is {_tie(diff, name)}' for name in diff.ties], _MOST_TIES)}"


def _tie(diff: Diff, name: str) -> str:
    return f"tied to {diff.ties[name]} in {'actual' if name in diff.actual.leaves else 'expected'}"


def _hints(diff: Diff) -> Iterator[str]:
    """The options that would help."""
    report = diff.report
    unpaired = min(len(report.missing), len(report.unexpected))
    if unpaired:
        gained, hint = _naming_hint(diff)
        unpaired -= gained
        if hint:
            yield hint
    if diff.options.check_dtype and "dtype" in report.differences.values():
        yield "To compare the values of arrays whose dtypes differ, add --ignore-dtype"
    if not diff.matches and (unpaired > 0 or "shape" in report.differences.values() or _may_be_rearranged(report)):
        yield "To look for the same values under other names or in another order, add --match-values"


def _naming_hint(diff: Diff) -> tuple[int, str]:
    """The change of names that pairs up the most, and how many."""
    hints = [(0, "")]
    if prefixes := likely_prefixes(diff.report.unexpected, diff.report.missing):
        hints.append((prefixes.matches, f"{prefix_hint(diff.report)}; see --strip-prefix"))
    if guess := likely_rename(diff.actual.leaves, diff.expected.leaves):
        rename, gained = guess
        option = shlex.join(["--rename", rename.pattern.pattern, rename.replacement])
        # Two prefixes that begin alike differ in their middle, which a rename says better. The first of equals wins.
        in_the_middle = prefixes and prefixes.actual.split(".")[0] == prefixes.expected.split(".")[0]
        hint = gained, f"Names may differ in one part: {gained:,} more would match with {option}"
        hints.insert(0 if in_the_middle else len(hints), hint)
    return max(hints, key=itemgetter(0))


def _may_be_rearranged(report: StateComparison) -> bool:
    """A few arrays differ in much of their elements. Where most arrays do, training is the likelier cause."""
    arrays = [found for found in report.comparisons.values() if found.numel > 1]
    changed = sum(
        not found and (4 * found.mismatches >= found.numel or (found.norm_error or 0) > 0.5) for found in arrays
    )
    return 0 < changed <= (len(arrays) + 1) // 2


def _match_lines(matches: Matches, sought: int) -> list[str]:
    rows = [(name, how, found.name) for how in _HOWS for name, found in matches.found.items() if found.how == how]
    counts = [f"{count:,} {how}" for how, count in Counter(how for _, how, _ in rows).items()]
    if matches.ambiguous:
        counts.append(f"{len(matches.ambiguous):,} with several candidates")
        rows += [(name, "several", _listed(others, _MOST_CANDIDATES)) for name, others in matches.ambiguous.items()]
    if sought > len(rows) or not rows:
        counts.append(f"{sought - len(rows):,} not found")
    summary = f"The values of expected, sought in actual: {', '.join(counts)}"
    if not rows:
        return [summary]
    shown = _folded(rows) if len(rows) > _MOST_MATCHES else rows
    return [summary, "", short_table(("expected", "values", "actual"), shown, _MOST_MATCHES)]


def _folded(rows: list[Row]) -> list[Row]:
    """One row for all the layers that match alike, so that one that does not stands out."""
    groups = defaultdict(list)
    for name, how, other in rows:
        same_layer = _INDEX.findall(name) == _INDEX.findall(other)
        groups[_INDEX.sub("", name), how, _INDEX.sub("", other), same_layer].append((name, how, other))
    return [
        (name, how, f"{other}, and {len(rest):,} more alike" if rest else other)
        for (name, how, other), *rest in groups.values()
    ]


def _listed(items: Sequence[str], most: int) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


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
