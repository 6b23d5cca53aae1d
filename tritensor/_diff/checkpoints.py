"""Opening a checkpoint, which is one file, an index of shards, or a folder."""

import json
import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from tritensor._comparing.states import End, by_name, ends_of
from tritensor._diff.distributed import read_distributed
from tritensor._diff.files import Checkpoint, about, head_of, shard_beside, size_of
from tritensor._diff.formats import read_file, reader_for
from tritensor._diff.leaves import are_copies

_METADATA = ".metadata", "__*.metadata"
# What a folder's checkpoint may be made of. The first kind that the folder has is taken.
_FOLDER_KINDS = (
    *((pattern,) for pattern in _METADATA),
    ("*.distcp",),
    ("*.safetensors.index.json",),
    ("*.safetensors",),
    ("*.index.json",),
    ("pytorch_model*.bin",),
    ("*.pt", "*.pth", "*.bin", "*.ckpt"),
    ("*.npz", "*.npy"),
)
# Weights in formats that are not read. A report names them, so that nobody takes them for compared.
_FOREIGN = "gguf h5 hdf5 keras msgpack nemo onnx onnx_data ot pb pdparams pickle pkl tar tflite data-*-of-*"
_PATTERNS = (*(pattern for kind in _FOLDER_KINDS for pattern in kind), *(f"*.{each}" for each in _FOREIGN.split()))
_LARGEST_INDEX = 64 * 2**20


def open_checkpoint(path: Path, other: Path) -> tuple[Checkpoint, list[Path]]:
    """And the checkpoint files in or under it that are left unread. `other` says which subfolders are read."""
    with about(path):
        if not path.is_dir():
            return _file(path), []
        present = list(_checkpoint_files(path, []))
        parts, read = dict[Path, Checkpoint](), set[Path]()
        for folder, files in _by_folder(present).items():
            inside = folder.relative_to(path)
            is_top = not inside.parts
            is_shared = (other / inside).is_dir() and not any(name.startswith(".") for name in inside.parts)
            # An index further up may have its shards here.
            if (is_top or is_shared) and (chosen := _chosen([file for file in files if file not in read], is_top)):
                with about(folder):
                    parts[inside] = _folder(chosen, is_top)
                read.update(chosen, parts[inside].files)
        if not parts:
            seen = f", though it has {present[0].relative_to(path)}" if present else ""
            raise ValueError(f"is a folder with no checkpoint to compare{seen}; name the folder or file that has one")
        ends = by_name(
            (f"{inside.as_posix()}/{name}" if inside.parts else name, end)
            for inside, part in parts.items()
            for name, end in part.ends.items()
        )
    files = [file for part in parts.values() for file in part.files]
    unread = [file for file in present if file not in read]
    return Checkpoint(ends, any(part.flat for part in parts.values()), files), unread


def _checkpoint_files(folder: Path, above: list[Path]) -> Iterator[Path]:
    """In or under it. A subfolder that cannot be listed stands for whatever it holds."""
    above = [*above, folder.resolve()]
    for path in sorted(folder.iterdir()):
        if path.name == ".git" or path.name.startswith("._"):  # git's copies, and macOS's notes on a file
            continue
        try:
            if not path.is_dir():
                if _is_checkpoint_file(path):
                    yield path
            elif not any(each.is_relative_to(path.resolve()) for each in above):  # a link may lead back up
                yield from _checkpoint_files(path, above)
        except PermissionError:
            yield path


def _is_checkpoint_file(path: Path) -> bool:
    if path.suffix == ".distcp" and path.is_file() and not size_of(path):  # from a rank with nothing to save
        return False
    if path.name == ".metadata":  # other programs use that name too
        return any(path.parent.glob("*.distcp")) or head_of(path).startswith(pickle.PROTO)
    return any(map(path.match, _PATTERNS)) or _has_known_format(path)


def _has_known_format(path: Path) -> bool:
    return path.is_file() and reader_for(head_of(path)) is not None


def _by_folder(files: list[Path]) -> dict[Path, list[Path]]:
    """Each folder comes before those in it."""
    folders = defaultdict(list)
    for file in files:
        folders[file.parent].append(file)
    return dict(sorted(folders.items()))


def _chosen(files: list[Path], is_top: bool) -> list[Path]:
    files = [file for file in files if not file.name.startswith(".") or file.name in _METADATA]
    for patterns in _FOLDER_KINDS:
        chosen = [file for file in files if any(map(file.match, patterns))]
        if "*.bin" in patterns and not is_top:  # a model's exports, such as OpenVINO's, use that name too
            chosen = [file for file in chosen if file.suffix != ".bin" or _has_known_format(file)]
        if chosen:
            return chosen
    return []


def _folder(chosen: list[Path], is_top: bool) -> Checkpoint:
    if any(map(chosen[0].match, _METADATA)):
        return read_distributed(chosen)
    if chosen[0].suffix == ".distcp":
        raise ValueError(f"has {chosen[0].name}, but not the hidden file .metadata that says what is in it")
    if is_top and chosen[0].suffix == ".json" and len(chosen) > 1:
        raise ValueError(f"has {len(chosen)} indexes, such as {chosen[0].name} and {chosen[1].name}; name one")
    parts = {file: _named(file, _file(file)) for file in chosen}
    ends = {name: end for part in parts.values() for name, end in part.ends.items()}
    if len(ends) < sum(len(part.ends) for part in parts.values()):
        if is_top:
            file, name = next((f, n) for f, part in parts.items() for n, end in part.ends.items() if ends[n] is not end)
            raise ValueError(f"{file.name} holds {name!r}, as does another file in this folder; name one of the files")
        # Such as a model in two precisions. There is no way to name one file of a subfolder, so all are compared.
        ends = {f"{file.name}/{name}": end for file, part in parts.items() for name, end in part.ends.items()}
    files = [file for part in parts.values() for file in part.files]
    return Checkpoint(ends, len(parts) > 1 or parts[chosen[0]].flat, files)


def _file(path: Path) -> Checkpoint:
    with about(path):
        if any(map(path.match, _METADATA)):
            return read_distributed([path])
        weight_map = _weight_map(path)
        return _shards(path, weight_map) if weight_map else read_file(path)


def _named(file: Path, part: Checkpoint) -> Checkpoint:
    """Among other files, a lone array goes by its file's name."""
    lone = part.ends.get("")
    return part._replace(ends=ends_of({file.stem: lone.value})) if lone and not lone.last else part


def _weight_map(path: Path) -> dict[str, str] | None:
    """From each leaf's name to its shard's. None if the file is no JSON object."""
    head = head_of(path)
    if not head.lstrip().startswith(b"{") or b"\0" in head or size_of(path) > _LARGEST_INDEX:
        return None
    try:
        weight_map = json.loads(path.read_bytes()).get("weight_map")
    except ValueError as error:
        raise ValueError(f"is a truncated or damaged index: {error}") from None
    if not (weight_map and isinstance(weight_map, dict) and all(isinstance(x, str) for x in weight_map.values())):
        raise ValueError('is JSON, but no index of shards: it has no "weight_map" from names to files')
    return weight_map


def _shards(index: Path, weight_map: Mapping[str, str]) -> Checkpoint:
    paths = {shard: shard_beside(index, shard) for shard in sorted(set(weight_map.values()))}
    parts, ends = dict[Path, Checkpoint](), dict[str, End]()
    for path in dict.fromkeys(paths.values()):
        with about(path):
            parts[path] = _named(path, read_file(path))
            for name, end in parts[path].ends.items():
                # Only one copy is compared, so any other must be the same.
                if ends.setdefault(name, end) is not end and not are_copies(ends[name].value, end.value):
                    raise ValueError(f"holds {name!r}, and another shard holds other values under that name")
    for name, shard in weight_map.items():
        if name not in parts[paths[shard]].ends:
            raise ValueError(f"says that {shard} holds {name!r}, and it does not")
    return Checkpoint(ends, len(parts) > 1 or any(part.flat for part in parts.values()), list(parts))
