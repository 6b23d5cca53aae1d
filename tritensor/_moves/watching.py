"""Lets `tritensor.perf.record` see the calls of every thread. With no watcher, a call pays for one test of a list."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tritensor._moves.extras import Extras
from tritensor._moves.move import Move
from tritensor._plan.forms import Form


class Call(NamedTuple):
    move: Move | None  # None for `equal`
    sources: Sequence[Form]
    extras: Extras  # with forms in place of arrays
    result: Form  # for `equal`, the other side


watchers: list[Callable[[Call], None]] = []


def notify(call: Call) -> None:
    for watcher in list(watchers):
        watcher(call)
