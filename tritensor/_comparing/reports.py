"""What `compare` and `compare_state` return."""

import io
from dataclasses import dataclass

from tritensor._layout.layout import Ints

# Of each kind of difference, in a printed report.
_MOST_ROWS = 8
_LONGEST_NAME = 100
_KINDS = "values", "shape", "dtype"
_ONLY_IN = {"missing": "expected", "unexpected": "actual"}


@dataclass(frozen=True)
class Comparison:
    """How two arrays differ. It is true when every pair of elements is close."""

    __module__ = "tritensor"

    mismatches: int
    first_index: Ints | None
    max_abs_error: float
    max_rel_error: float
    numel: int

    def __bool__(self) -> bool:
        return not self.mismatches

    def __str__(self) -> str:
        return described(self, 0.0)


def described(found: Comparison, atol: float) -> str:
    errors = f"largest error {found.max_abs_error:.6g} absolute, {found.max_rel_error:.6g} relative"
    if found:
        return f"no mismatch in {found.numel:,} elements; {errors}"
    count = f"{found.mismatches:,} of {found.numel:,} elements differ ({100 * found.mismatches / found.numel:.3g}%)"
    # The errors are over finite pairs, so by themselves they would not explain these mismatches.
    cause = "each by a NaN or an infinity; otherwise " if found.max_abs_error <= atol else ""
    return f"{count}, first at {found.first_index}; {cause}{errors}"


@dataclass(frozen=True, repr=False)
class StateComparison:
    """How two states differ. It is true when they have the same leaves, and all are close."""

    __module__ = "tritensor"

    differences: dict[str, str]  # "values", "shape" or "dtype"
    missing: list[str]
    unexpected: list[str]
    comparisons: dict[str, Comparison]  # of every leaf whose values were compared as numbers
    _details: dict[str, str]
    _leaves: int

    def __bool__(self) -> bool:
        return not (self.differences or self.missing or self.unexpected)

    def __repr__(self) -> str:
        names = [*self.differences, *self.missing, *self.unexpected]
        listed = "".join(f", {_shortened(name)!r}" for name in names[:3]) + ", ..." * (len(names) > 3)
        return f"<StateComparison: {self._headline()}{listed}>"

    def __str__(self) -> str:
        if self:
            return self._headline()
        if self._leaves == 1 and "" in self.differences:
            return f"Different {self.differences['']}: {self._details['']}"
        from rich.console import Console
        from rich.table import Table

        groups = {kind: [name for name, its in self.differences.items() if its == kind] for kind in _KINDS}
        table = Table("leaf", "differs in", "", box=None, pad_edge=False)
        for kind, names in (groups | {"missing": self.missing, "unexpected": self.unexpected}).items():
            for name in names[:_MOST_ROWS]:
                table.add_row(_shortened(name), kind, self._details.get(name, f"only in {_ONLY_IN.get(kind)}"))
            if len(names) > _MOST_ROWS:
                table.add_row(f"... and {len(names) - _MOST_ROWS:,} more", kind)
        text = io.StringIO()
        Console(file=text, width=1000, color_system=None, markup=False, emoji=False, force_jupyter=False).print(table)
        return "\n".join([self._headline(), *map(str.rstrip, text.getvalue().splitlines())])

    def _headline(self) -> str:
        return f"{len(self.differences) + len(self.missing) + len(self.unexpected):,} of {self._leaves:,} leaves differ"


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"...{name[-_LONGEST_NAME:]}"
