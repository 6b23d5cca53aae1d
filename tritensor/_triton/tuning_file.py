"""The tuning file. Its format is in docs/tuning.md, and every later release must read it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import BaseModel, ConfigDict, ValidationError

from tritensor._files import write_atomically
from tritensor._triton.tuning import Key
from tritensor.kernels.schedule import Setting

VERSION = 1


class UnusableFile(ValueError):
    pass


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    card: str
    triton: str
    pattern: str
    warps: Literal[4, 8]
    doublings: Literal[-1, 0, 1]


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: Literal[1]
    entries: list[_Entry]


def read(path: Path) -> dict[Key, Setting]:
    try:
        content: Any = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise UnusableFile(f"the tuning file {path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise _damaged(path, str(error)) from None
    version = content.get("version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise UnusableFile(f"the tuning file {path} has version {version}, and we read {VERSION}; upgrade tritensor")
    try:
        entries = _File.model_validate(content).entries
    except ValidationError as error:
        first = error.errors()[0]
        raise _damaged(path, f"{'.'.join(map(str, first['loc'])) or 'top level'}: {first['msg']}") from None
    return {(entry.card, entry.triton, entry.pattern): Setting(entry.warps, entry.doublings) for entry in entries}


def add(path: Path, winners: Mapping[Key, Setting]) -> None:
    """Merges under a lock and renames into place, so writers lose nothing and readers never see half a file."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        entries = [
            {"card": card, "triton": triton, "pattern": pattern, **setting._asdict()}
            for (card, triton, pattern), setting in sorted({**read(path), **winners}.items())
        ]
        write_atomically(path, json.dumps({"version": VERSION, "entries": entries}, indent=1).encode())


def _damaged(path: Path, reason: str) -> UnusableFile:
    return UnusableFile(f"the tuning file {path} is damaged ({reason}); delete it and run `tritensor tune` again")
