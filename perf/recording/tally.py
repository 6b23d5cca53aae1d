"""Counting the calls of each distinct move."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from tritensor.perf.cases import Case
from tritensor.perf.recording.places import Place, current_place
from tritensor.perf.sweeping import describe_failure

OWN_CALL = "already a call of tritensor"


@dataclass(frozen=True)
class Entry:
    case: Case
    why_not: str | None  # why `accelerate` would leave it, or None if it would take it
    places: dict[Place, int] = field(default_factory=lambda: defaultdict(int))

    @property
    def calls(self) -> int:
        return sum(self.places.values())

    @property
    def traffic(self) -> int:
        return self.calls * self.case.traffic

    @property
    def ranked_places(self) -> list[Place]:
        """Lines, which can be edited, come before autograd nodes."""
        return sorted(self.places, key=lambda place: (place.is_node, -self.places[place]))


class _Thread(threading.local):
    in_a_move = False  # torch is making one, and the moves that it is made of must not count again


class Tally:
    """Any thread may add to it. It has no lock, which a forked child or a signal handler could find held."""

    def __init__(self, min_bytes: int) -> None:
        self.min_bytes, self.thread = min_bytes, _Thread()
        self.failure: str | None = None  # the first
        self._entries: dict[tuple[Case, str | None], Entry] = {}
        self._first: dict[tuple[Case, Place], Case] = {}

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """A move that cannot be described must not stop the user's script."""
        try:
            yield
        except Exception as error:
            self.failure = self.failure or f"{current_place().text}: {describe_failure(error)}"

    def counts(self, case: Case) -> bool:
        return case.traffic >= self.min_bytes

    def add(self, case: Case, why_not: str | None) -> None:
        place = current_place()
        if case.shifts or case.starts:
            # These may change at every step, so the first that a place used stand for the rest.
            layouts = replace(case, shifts=(), starts=tuple(start and 0 for start in case.starts))
            case = self._first.setdefault((layouts, place), case)
        self._entries.setdefault((case, why_not), Entry(case, why_not)).places[place] += 1

    def entries(self) -> list[Entry]:
        """A snapshot, with the most bytes first."""
        copies = [replace(entry, places=dict(entry.places)) for entry in list(self._entries.values())]
        return sorted((entry for entry in copies if entry.places), key=lambda entry: -entry.traffic)
