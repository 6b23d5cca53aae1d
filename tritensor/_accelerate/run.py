"""What one run of `accelerate` has seen and decided, and its account of that."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from tritensor._accelerate import choices, estimates
from tritensor._accelerate.choices import Eligible
from tritensor._accelerate.kinds import Key, Kind
from tritensor._accelerate.race import OURS, TORCH
from tritensor._arrays.devices import is_capturing
from tritensor._caches import CACHE_SIZE


class Run:
    def __init__(self, device: str, min_bytes: int | None, races: bool) -> None:
        self.device = torch.device(device)  # with no index, every device of its type
        self._gpu = self.device.index
        if min_bytes is None:
            min_bytes = choices.DEFAULT_MIN_BYTES if races or device == "cpu" else estimates.UNRACED_MIN_BYTES
        self.min_bytes, self.races = min_bytes, races
        self.taken = Counter[str]()  # by op
        self.left = Counter[str]()  # by reason, of the calls that belong to no kind
        self.timed_calls = self.compiling_calls = 0
        self.compiling_seconds = 0.0
        self.has_warned = False
        self.kinds: dict[Key, Kind] = {}  # a kind has a key for each size that it has met

    def why_not(self, call: Eligible) -> str | None:
        if call.traffic < self.min_bytes:
            return choices.TOO_SMALL
        if self._gpu is not None and self._gpu != call.gpu:
            return "on another GPU"
        return None if self.races else estimates.why_slower(call)

    def kind_for(self, key: Key, op: str, arguments: Sequence[Any]) -> Kind | None:
        """None if the call is of a new kind, and there are too many already."""
        if key not in self.kinds and len(self.kinds) < CACHE_SIZE:
            near = next((kind for kind in self._distinct_kinds() if kind.covers(key)), None)
            self.kinds.setdefault(key, near or Kind(key, op, arguments, self.races))
        return self.kinds.get(key)

    def saved(self) -> float | None:
        """A lost race counts too, with the calls that we made in it."""
        if not self.races:
            return None
        total = 0.0
        for kind in self._read_kinds():
            torchs, ours = (kind.race.seconds(side, kind.our_traffic) for side in (TORCH, OURS))
            total += torchs - ours if torchs and ours else 0.0
        return total

    def headline(self) -> str:
        if not self.taken:
            return "tritensor took none of torch's calls."
        counts = ", ".join(f"{count:,} {op}" for op, count in self.taken.items())
        sentences = [f"tritensor took {self.taken.total():,} of torch's calls: {counts}."]
        if saved := self.saved():
            sentences.append(f"By the times measured, that {'saved' if saved > 0 else 'lost'} {duration(abs(saved))}.")
        if self.compiling_seconds:
            sentences.append(f"Compiling took {duration(self.compiling_seconds)}, which is not counted.")
        return " ".join(sentences)

    def account(self) -> str:
        lines = [self.headline()]
        if kinds := sorted(self._read_kinds(), key=lambda kind: -kind.calls):
            lines.append(_row("calls", "torch", "tritensor", "kept by", "kind, by its first call"))
        for kind in kinds:
            times = (duration(kind.race.seconds(side)) for side in (TORCH, OURS))
            failure = f", since tritensor raised {kind.failure}" if kind.failure else ""
            lines.append(_row(f"{kind.calls:,}", *times, kind.keeper or "undecided", kind.name + failure))
        if self.left:
            lines.append("Left with torch:")
            lines += [f"{count:>9,}  {reason}" for reason, count in self.left.most_common()]
        return "\n".join(lines)

    def _distinct_kinds(self) -> list[Kind]:
        return list(dict.fromkeys(self.kinds.copy().values()))

    def _read_kinds(self) -> list[Kind]:
        kinds = self._distinct_kinds()
        if not is_capturing():
            for kind in kinds:
                kind.read_times()
        return kinds


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:,.{2 if seconds * scale < 100 else 1}f} {unit}"


def _row(*cells: str) -> str:
    return "{:>9}  {:>9}  {:>9}  {:<9}  {}".format(*cells)
