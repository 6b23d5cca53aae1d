"""A sweep's records as JSON and CSV files."""

import csv
import io
import json
from pathlib import Path
from typing import Any

from tritensor._files import write_atomically
from tritensor.perf.sweeping import Record

VERSION = 1


def write_json(path: Path, facts: dict[str, str], records: list[Record]) -> None:
    content = {"version": VERSION, "machine": facts, "records": records}
    write_atomically(path, (json.dumps(content, indent=1) + "\n").encode())


def write_csv(path: Path, facts: dict[str, str], records: list[Record]) -> None:
    """Each row carries the machine and versions, so that files can be joined."""
    machine = {f"{key}_version" if key not in ("device", "machine") else key: value for key, value in facts.items()}
    rows = [{**record, **machine, "format_version": VERSION} for record in records]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    write_atomically(path, text.getvalue().encode())


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return "x".join(map(str, value))
    # A spreadsheet would run text that starts like a formula.
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
