"""Guessing the prefix by which the names of two states differ, such as the "module." that DDP adds."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

# A prefix ends at one of a name's first few separators.
_BOUNDARY = re.compile(r"^|(?<=[./:_-])")
_MOST_CUTS = 16
# A suffix that more names share, such as "weight", says nothing about which belong together.
_MOST_CANDIDATES = 4


class Prefixes(NamedTuple):
    actual: str
    expected: str
    matches: int  # the names that would pair up with these taken off


def likely_prefixes(unexpected: Sequence[str], missing: Sequence[str]) -> Prefixes | None:
    """None unless one pair of prefixes explains half of the names on the side that has fewer."""
    prefixes_of = defaultdict(list)
    for name in unexpected:
        for prefix, rest in _cuts(name):
            prefixes_of[rest].append(prefix)
    votes = Counter[tuple[str, str]]()
    for name in missing:
        for prefix, rest in _cuts(name):
            if rest in prefixes_of:
                votes.update((theirs, prefix) for theirs in prefixes_of[rest][:_MOST_CANDIDATES])
                break
    for (actual, expected), matches in votes.most_common(1):
        if 2 * matches >= min(len(unexpected), len(missing)):
            return Prefixes(actual, expected, matches)
    return None


def _cuts(name: str) -> Iterator[tuple[str, str]]:
    """Shortest prefix first: ("", "a.b"), then ("a.", "b")."""
    places = (boundary.end() for boundary in islice(_BOUNDARY.finditer(name), _MOST_CUTS))
    return ((name[:place], name[place:]) for place in places if place < len(name))
