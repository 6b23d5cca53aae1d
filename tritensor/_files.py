"""Writing a file so that nobody ever sees half of it."""

import os
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
