"""A recording for people: its largest moves, and how much there is to gain."""

from collections import Counter

from rich.console import Group
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from tritensor._layout import formats
from tritensor.perf.arrays import Strided
from tritensor.perf.cases import JOINS, Case
from tritensor.perf.recording.tally import OWN_CALL, Entry
from tritensor.perf.tables import plain_table

_MOST_ROWS, _MOST_DENSE_ROWS, _MOST_PLACES = 20, 3, 3


def report(entries: dict[str, Entry], min_bytes: int) -> Group:
    """`entries` go by their workloads' names, with the most bytes first."""
    if not entries:
        return Group(Text(f"No move of at least {decimal(min_bytes)} was made, so there is nothing to gain."))
    dense = {name: entry for name, entry in entries.items() if _is_dense(entry)}
    others = {name: entry for name, entry in entries.items() if name not in dense}
    table = plain_table("calls", "bytes", first="move")
    table.add_column("made at, and\nwould accelerate take it?", overflow="fold")
    _add_rows(table, others, _MOST_ROWS)
    _add_rows(table, dense, _MOST_DENSE_ROWS)
    return Group(table, Text(), *map(Text, _summary(list(entries.values()), min_bytes)))


def _is_dense(entry: Entry) -> bool:
    """Whether it is torch's copy or cast of one run of memory to another, which nothing can speed up."""
    case = entry.case
    plain = case.op == "copy" and not case.flips and entry.why_not != OWN_CALL
    sides = zip(case.shape, case.inputs[0].strides, case.result.strides, strict=False)
    alike = all(size == 1 or source == target for size, source, target in sides) or not any(case.inputs[0].strides)
    return plain and alike and formats.is_dense(case.shape, case.result.strides)


def _add_rows(table: Table, entries: dict[str, Entry], most: int) -> None:
    for name, entry in list(entries.items())[:most]:
        places = [place.text for place in entry.ranked_places]
        if len(places) > _MOST_PLACES:
            places[_MOST_PLACES - 1 :] = [f"and {len(places) - _MOST_PLACES + 1} more"]
        verdict = f"no: {entry.why_not}" if entry.why_not else "yes"
        move = Text.assemble((name, "bold"), *(f"\n  {line}" for line in _layouts(entry.case)))
        table.add_row(move, f"{entry.calls:,}", decimal(entry.traffic), Text("\n".join([*places, verdict])))
    if rest := list(entries.values())[most:]:
        calls, traffic = sum(entry.calls for entry in rest), sum(entry.traffic for entry in rest)
        table.add_row(f"{len(rest):,} more", f"{calls:,}", decimal(traffic))
    table.add_section()


def _layouts(case: Case) -> list[str]:
    source, dtypes = case.inputs[0], " to ".join(dict.fromkeys([case.dtype, case.out_dtype]))
    what = f"{'x'.join(map(str, case.shape))} {dtypes}".strip()
    for name, values in (("flip", case.flips), ("shifts", case.shifts)):
        what += f", {name} {list(values)}" if values else ""
    if case.op in JOINS:
        what += f", {len(case.inputs)} parts on dim {case.dim}"
        # The part that is not contiguous is the one to know about.
        source = min(case.inputs, key=lambda part: formats.is_contiguous(part.shape, part.strides))
    return [what, f"{_strides(source)} to {case.out_format or _strides(case.result)}"]


def _strides(array: Strided) -> str:
    if formats.is_contiguous(array.shape, array.strides) and not array.flips:
        return formats.CONTIGUOUS
    return f"({','.join(str(-stride if dim in array.flips else stride) for dim, stride in enumerate(array.strides))})"


def _summary(entries: list[Entry], min_bytes: int) -> list[str]:
    total, shares = sum(entry.traffic for entry in entries), Counter[str]()
    taken, dense = "accelerate would take", "dense copies and casts, which torch already does at full speed"
    for entry in entries:
        left = entry.why_not if entry.why_not == OWN_CALL else f"would stay with torch: {entry.why_not}"
        shares[taken if entry.why_not is None else dense if _is_dense(entry) else str(left)] += entry.traffic
    lines = [
        f"{sum(entry.calls for entry in entries):,} calls of {len(entries):,} distinct moves of at least "
        f"{decimal(min_bytes)} read and wrote {decimal(total)}:",
        *(f"{share / total:6.0%} {decimal(share):>9}  {kind}" for kind, share in shares.most_common()),
    ]
    if shares[taken]:
        gain = f"`tritensor run` can save at most the time that torch spends on that {decimal(shares[taken])}."
    elif shares[dense] + shares[OWN_CALL] == total:
        gain = "There is nothing to gain."
    else:
        gain = "There is nothing to gain with `tritensor run` at these sizes. Calling tritensor yourself may help."
    return [*lines, gain]
