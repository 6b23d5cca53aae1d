"""Opening a checkpoint, which is one file, an index of shards, or a folder."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath
from stat import S_ISREG
from typing import NamedTuple

from tritensor._comparing.states import End, ends_of
from tritensor.perf.diff.formats import read_file

# What a folder's checkpoint may be made of. The first kind that the folder has is taken.
_FOLDER_KINDS = (
    ("*.safetensors.index.json",),
    ("*.safetensors",),
    ("*.index.json",),
    ("pytorch_model*.bin",),
    ("*.pt", "*.pth", "*.bin", "*.ckpt"),
    ("*.npz", "*.npy"),
)
_LARGEST_INDEX = 64 * 2**20


class Checkpoint(NamedTuple):
    ends: dict[str, End]
    flat: bool  # see `Contents`
    files: list[Path]
    unread: list[Path]  # other checkpoint files in the folder, such as an optimizer's beside a model's


def open_checkpoint(path: Path) -> Checkpoint:
    with about(path):
        if path.is_dir():
            return _folder(path)
        if weight_map := _weight_map(path):
            return _shards(path, weight_map)
        return Checkpoint(*read_file(path), [path], [])


class Unreadable(Exception):
    """Its message names a file, and says what is wrong with it."""


@contextmanager
def about(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unreadable(f"{path}: {error.strerror or error}") from None
    except (ValueError, TypeError, ImportError) as error:
        raise Unreadable(f"{path}: {error}") from None


def _folder(folder: Path) -> Checkpoint:
    names = sorted(file for file in folder.iterdir() if not file.name.startswith("."))
    kinds = [[file for file in names if any(map(file.match, patterns))] for patterns in _FOLDER_KINDS]
    if not (chosen := next(filter(None, kinds), None)):
        raise ValueError("is a folder with no checkpoint file or index in it; name the folder or file that has one")
    if chosen[0].suffix != ".json":
        found = _joined(chosen, {})
    elif len(chosen) == 1:
        found = open_checkpoint(chosen[0])
    else:
        raise ValueError(f"has {len(chosen)} indexes, such as {chosen[0].name} and {chosen[1].name}; name one")
    return found._replace(unread=sorted({file for kind in kinds for file in kind} - {*chosen, *found.files}))


def _weight_map(path: Path) -> dict[str, str] | None:
    """From each leaf's name to its shard's. None if the file is no JSON object."""
    _check_is_file(path)
    with path.open("rb") as file:
        head = file.read(64)
        if not head.lstrip().startswith(b"{") or b"\0" in head or path.stat().st_size > _LARGEST_INDEX:
            return None
        try:
            weight_map = json.loads(head + file.read()).get("weight_map")
        except ValueError as error:
            raise ValueError(f"is a truncated or damaged index: {error}") from None
    if not (weight_map and isinstance(weight_map, dict) and all(isinstance(x, str) for x in weight_map.values())):
        raise ValueError('is JSON, but no index of shards: it has no "weight_map" from names to files')
    return weight_map


def _shards(index: Path, weight_map: Mapping[str, str]) -> Checkpoint:
    folder, shards = index.parent, sorted(set(weight_map.values()))
    # In Hugging Face's cache, the index and its shards are all links into one folder of blobs.
    homes = folder.resolve(), index.resolve().parent
    for shard in shards:
        leaves_by_name = PurePath(shard).is_absolute() or ".." in PurePath(shard).parts
        if leaves_by_name or not any(map((folder / shard).resolve().is_relative_to, homes)):
            raise ValueError(f"names the shard {shard!r}, which is outside its folder")
    found = _joined([folder / shard for shard in shards], {name: folder / shard for name, shard in weight_map.items()})
    if absent := next((name for name in weight_map if name not in found.ends), None):
        raise ValueError(f"says that {weight_map[absent]} holds {absent!r}, and it does not")
    return found


def _joined(files: list[Path], owners: Mapping[str, Path]) -> Checkpoint:
    """`owners` says which file to take a name from, where an index does."""
    ends: dict[str, End] = {}
    for file in files:
        with about(file):
            _check_is_file(file)
            contents = read_file(file)
            for name, end in contents.ends.items():
                name = name if end.last else file.stem
                if owners.get(name, file) != file:
                    continue
                if name in ends:
                    raise ValueError(f"holds {name!r}, as does another file in its folder; name one of the files")
                ends[name] = end if end.last else ends_of({name: end.value})[name]
    return Checkpoint(ends, contents.flat or len(files) > 1, files, [])


def _check_is_file(path: Path) -> None:
    if not S_ISREG(path.stat().st_mode):
        raise ValueError("is no regular file, so it cannot be mapped; save it to one first")
