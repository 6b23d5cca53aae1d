"""Reading a torch.distributed.checkpoint, with no process group.

Each rank writes a shard: the output of torch.save for each of its pieces, one after another. A pickle of metadata says
where each piece lies in its shard, and where in its tensor. torch's own reader would run code from both.
"""

import io
import pickle
from bisect import bisect_left
from collections import OrderedDict, defaultdict
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tritensor._arrays import kinds
from tritensor._comparing.states import End, by_name, ends_of
from tritensor._diff import files, pickles
from tritensor._diff.files import Checkpoint, about, check_accounted, parsing
from tritensor._diff.leaves import Bits, Deferred, are_copies, as_numpy, loaded
from tritensor._diff.torch_files import read_torch
from tritensor._layout.layout import Ints

# Packages whose classes are met in metadata. None of them is imported: each class gets a stand-in.
_PACKAGES = {"torch", "pathlib", "megatron"}

# A start and a stop for each dim.
Box = tuple[tuple[int, int], ...]


class _Piece(NamedTuple):
    shard: Path
    start: int
    length: int
    corner: Ints  # in its tensor


class _Item(NamedTuple):
    shape: Ints | None  # None for a value that is no tensor, which is saved whole
    pieces: list[_Piece]


def read_distributed(indexes: list[Path]) -> Checkpoint:
    """There is one file of metadata, or one from each rank where they saved without collectives."""
    items: dict[str, _Item] = {}
    for index in indexes:
        with about(index):
            for name, item in _items(index).items():
                items.setdefault(name, _Item(item.shape, [])).pieces.extend(item.pieces)
    shards = defaultdict(set)
    for item in items.values():
        for piece in item.pieces:
            shards[piece.shard].add((piece.start, piece.length))
    for shard, places in shards.items():
        with about(shard):
            _check_shard(shard, places)
    ends = by_name(entry for name, item in items.items() for entry in _ends(name, item).items())
    return Checkpoint(ends, True, [*indexes, *sorted(shards)])


class _Unpickler(pickle.Unpickler):
    refused: str | None = None

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module.partition(".")[0] not in _PACKAGES:
            self.refused = self.refused or f"{module}.{name}"
        return pickles.stand_in_for(f"{module}.{name}")


def _items(index: Path) -> dict[str, _Item]:
    size, stream = files.size_of(index), io.BytesIO(index.read_bytes())
    unpickler = _Unpickler(stream)
    try:
        with parsing("metadata"):
            metadata = unpickler.load()
    finally:
        if unpickler.refused:
            raise pickles.refusal(unpickler.refused)
    check_accounted(size, stream.tell())
    shard_named = cache(partial(files.shard_beside, index))
    try:
        entries = metadata.state["state_dict_metadata"].items()
        items = {name: _Item(_ints((entry.state or {}).get("size")), []) for name, entry in entries}
        for key, place in metadata.state["storage_data"].items():
            if transforms := place.state.get("transform_descriptors"):
                raise ValueError(f"says that its shards went through {transforms[0]}; save them with no extension")
            shard, corner = shard_named(place.state["relative_path"]), _ints(key.state.get("offset")) or ()
            items[key.state["fqn"]].pieces.append(_Piece(shard, place.state["offset"], place.state["length"], corner))
    except (AttributeError, LookupError, TypeError):
        raise ValueError("is not metadata as the FileSystemWriter of torch.distributed.checkpoint writes it") from None
    if absent := next((name for name, item in items.items() if not item.pieces), None):
        raise ValueError(f"lists {absent!r}, and no shard that holds it")
    return items


def _ints(size: pickles.StandIn | None) -> Ints | None:
    """Of a torch.Size."""
    return None if size is None else tuple(size.arguments[0])


def _check_shard(shard: Path, places: set[tuple[int, int]]) -> None:
    size, needed = files.size_of(shard), max(start + length for start, length in places)
    if size < needed:
        raise ValueError(f"is truncated: it has {size:,} bytes, and its metadata says {needed:,}")
    if files.head_of(shard)[8:9] == b"{":
        raise ValueError("was written as safetensors; save it with the default serialization_format")
    check_accounted(size, sum(length for _, length in places))


def _ends(name: str, item: _Item) -> dict[str, End]:
    if item.shape is not None:
        size = sum(piece.length for piece in item.pieces)
        return ends_of({name: Deferred(size, partial(_assembled, name, item.shape, item.pieces))})
    # Such as a tuple, whose entries are named as they would be in any other format.
    first, *others = map(_read, item.pieces)
    for ends in others:
        if ends.keys() != first.keys() or not all(are_copies(ends[key].value, first[key].value) for key in ends):
            raise ValueError(f"its ranks saved different values for {name!r}")
    return ends_of({f"{name}.{key}" if end.last else name: end.value for key, end in first.items()})


def _read(piece: _Piece) -> dict[str, End]:
    with about(piece.shard):
        data = files.mapped(piece.shard)[piece.start : piece.start + piece.length]
        contents = read_torch(data, files.open_archive(data))
        check_accounted(piece.length, contents.accounted)
    return contents.ends


def _assembled(name: str, shape: Ints, pieces: list[_Piece]) -> object:
    """Only one piece is in memory at a time."""
    whole, dtype, boxes = None, None, set[Box]()
    for piece in pieces:
        its_dtype, part = _array_in(name, piece)
        if whole is None:
            whole, dtype = np.ndarray(shape, part.dtype, files.room_for(prod(shape) * part.itemsize)), its_dtype
        if not part.size:  # its corner may lie anywhere
            continue
        box = tuple((start, start + size) for start, size in zip(piece.corner, part.shape, strict=False))
        if (its_dtype, part.dtype) != (dtype, whole.dtype) or part.ndim != len(box) or not _is_within(box, shape):
            raise ValueError(f"{piece.shard.name} holds a piece of {name!r} that does not fit its shape or dtype")
        place = tuple(slice(*span) for span in box)
        if box in boxes and not are_copies(np.asarray(whole[place]), part):
            raise ValueError(f"its ranks saved different values for {name!r}")
        whole[place] = part
        boxes.add(box)
        del part
    if whole is None or not _tile(boxes, shape):
        raise ValueError(f"the pieces of {name!r} leave a gap or overlap; a rank's files may be absent")
    return whole if dtype is None else Bits(dtype, shape, whole)


def _is_within(box: Box, shape: Ints) -> bool:
    return len(box) == len(shape) and all(
        0 <= start < stop <= size for (start, stop), size in zip(box, shape, strict=True)
    )


def _array_in(name: str, piece: _Piece) -> tuple[str | None, NDArray[Any]]:
    """For a dtype with no numbers, its name, and its items as integers."""
    ends = _read(piece)
    leaf = loaded(ends[""].value) if list(ends) == [""] else None
    if isinstance(leaf, Bits):
        return leaf.dtype, leaf.data
    if not kinds.is_torch(leaf):
        raise ValueError(f"{piece.shard.name} holds a piece of {name!r} that is not a plain tensor")
    return None, as_numpy(leaf)


def _tile(boxes: set[Box], shape: Ints) -> bool:
    """Whether each element is in exactly one box. They are counted on the grid that the boxes' edges make."""
    edges = [sorted({0, size}.union(*(box[dim] for box in boxes))) for dim, size in enumerate(shape)]
    counts = np.zeros([len(along) - 1 for along in edges], int)
    for box in boxes:
        counts[
            tuple(slice(*(bisect_left(along, edge) for edge in span)) for along, span in zip(edges, box, strict=True))
        ] += 1
    return bool(np.all(counts == 1))
