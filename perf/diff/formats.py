"""Opening one checkpoint file. Its first bytes tell the format, arrays are mapped, and no code in it is run."""

import io
import json
import math
import re
import struct
import warnings
import zipfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from pickle import UnpicklingError
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tritensor._arrays import kinds
from tritensor._arrays.dtypes import numpy_dtype
from tritensor._comparing.states import End, ends_of
from tritensor._optional import require
from tritensor._plan.elements import ELEMENTS
from tritensor.perf.diff.leaves import CHUNK_BYTES, Bits, Bytes, Deferred, chunks_of, spilled

if TYPE_CHECKING:
    import torch

# The number that torch.save pickled first, before it wrote zip files.
_LEGACY_TORCH = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
# Classes that training scripts save beside their weights, and whose constructors only hold values.
_INERT_CLASSES = [Namespace, SimpleNamespace, PurePosixPath, type(Path())]
# A compressed or byte-swapped array beyond this is unpacked into a temporary file.
_MOST_IN_MEMORY = 32 * 2**20

_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}


class Contents(NamedTuple):
    ends: dict[str, End]
    flat: bool = True  # the format holds names alone, and no containers or keys


def read_file(path: Path) -> Contents:
    with path.open("rb") as file:
        head = file.read(64)
    # First, since its header's length could begin like any other format.
    if head[4:9] == b"\0\0\0\0{":
        return _safetensors(path)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return Contents(ends_of(_npy(np.memmap(path, np.uint8, "r"))))
    if head.startswith(b"PK"):
        return _zip(path)
    if _LEGACY_TORCH in head:
        return _torch(path, legacy=True)
    if head.startswith(b"version https://git-lfs"):
        raise ValueError("is a Git LFS pointer; fetch the checkpoint with git lfs pull")
    if len(head) < 9:
        raise ValueError(f"is truncated: it has only {len(head)} bytes" if head else "is empty")
    raise ValueError("has an unknown format; use safetensors, torch.save, .npy or .npz, or a folder or index of shards")


@contextmanager
def _parsing(format_name: str) -> Iterator[None]:
    """Each library has its own errors for a damaged file, and lets others through."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UnpicklingError) and (refused := re.search(r"GLOBAL ([\w.]+)", str(error))):
            raise ValueError(
                f"holds a pickled {refused[1]}, and loading that could run code; save tensors and plain values alone"
            ) from None
        cause = str(error).partition("WeightsUnpickler error:")[2].strip() or str(error) or type(error).__name__
        raise ValueError(f"is a truncated or damaged {format_name} file: {cause.splitlines()[0][:150]}") from None


def _safetensors(path: Path) -> Contents:
    library = require("safetensors")
    # The library checks the header against the file. It hands out only copies, so the arrays are mapped here.
    with _parsing("safetensors"), library.safe_open(path, "numpy"):
        whole = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(whole[:8].tobytes(), "little")
    header, arrays = json.loads(whole[8:start].tobytes()), dict[str, object]()
    header.pop("__metadata__", None)
    for name, entry in sorted(header.items()):
        data, shape = whole[start:][slice(*entry["data_offsets"])], tuple(entry["shape"])
        dtype = _SAFETENSORS_DTYPES.get(entry["dtype"], entry["dtype"])
        known = dtype in ELEMENTS
        arrays[name] = np.ndarray(shape, numpy_dtype(dtype), data) if known else Bits(dtype, shape, data)
    return Contents(ends_of(arrays))


def _zip(path: Path) -> Contents:
    with _parsing("torch.save or .npz"), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if all(member.filename.endswith(".npy") for member in members):
        whole = np.memmap(path, np.uint8, "r")
        return Contents(ends_of({each.filename[:-4]: _npz_member(path, whole, each) for each in members}))
    files = {member.filename.partition("/")[2] for member in members}
    if "constants.pkl" in files:
        raise ValueError("is a TorchScript program, which is code; save its state_dict() with torch.save")
    if "data.pkl" not in files:
        raise ValueError("has an unknown format: it is a zip file, but not one from torch.save or np.savez")
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ValueError("is a torch.save file that has been zipped again; load it, and save it with torch.save")
    return _torch(path, legacy=False)


def _npz_member(path: Path, whole: Bytes, member: zipfile.ZipInfo) -> object:
    if member.compress_type != zipfile.ZIP_STORED:
        return Deferred(member.file_size, partial(_unpacked, path, member))
    # A member's data follows 30 bytes of header, which end with the lengths of its name and its extra field.
    with _parsing(".npz"):
        start = member.header_offset + 30 + sum(struct.unpack_from("<2H", whole.data, member.header_offset + 26))
    return _npy(whole[start : start + member.file_size])


def _unpacked(path: Path, member: zipfile.ZipInfo) -> object:
    with _parsing(".npz"), zipfile.ZipFile(path) as archive, archive.open(member) as stream:
        data = (
            spilled(chunks_of(stream)) if member.file_size > _MOST_IN_MEMORY else np.frombuffer(stream.read(), np.uint8)
        )
    leaf = _npy(data)
    return leaf.load() if isinstance(leaf, Deferred) else leaf


def _npy(data: Bytes) -> object:
    """A view of the array in the bytes of a .npy file."""
    with _parsing(".npy"):
        header = io.BytesIO(data[: 2**16].tobytes())
        first_version = np.lib.format.read_magic(header) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read(header)
    if dtype.hasobject:
        raise ValueError("holds a pickled array, and loading that could run code; save numbers, not objects")
    needed, data = math.prod(shape) * dtype.itemsize, data[header.tell() :]
    if len(data) < needed:
        raise ValueError(f"is truncated: an array of shape {shape} needs {needed:,} bytes, and has {len(data):,}")
    array = np.ndarray(shape, dtype, data, order="F" if fortran_order else "C")
    if dtype.name not in ELEMENTS:
        return Deferred(needed, lambda: Bits(str(dtype), shape, array.ravel().view(np.uint8)))
    return array if dtype.isnative or needed <= _MOST_IN_MEMORY else Deferred(needed, partial(_in_native_order, array))


def _in_native_order(array: NDArray[Any]) -> NDArray[Any]:
    items, step = array.ravel("K"), CHUNK_BYTES // array.itemsize
    data = spilled(items[start : start + step].byteswap().tobytes() for start in range(0, array.size, step))
    return np.ndarray(array.shape, array.dtype.newbyteorder("="), data, strides=array.strides)


def _torch(path: Path, legacy: bool) -> Contents:
    torch = require("torch")
    with _parsing("torch.save"), torch.serialization.safe_globals(_INERT_CLASSES), ExitStack() as stack:
        # Warnings about a file's pickle protocol or storage classes are nothing that this user can act on.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        file = stack.enter_context(path.open("rb"))
        if legacy:
            place = _placing_in(torch.from_numpy(spilled(chunks_of(file))).untyped_storage())
            file.seek(0)
            state = torch.load(file, map_location=place, weights_only=True, mmap=False)
        elif path.suffix == ".safetensors":  # torch.load would go by the name
            state = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return Contents({name: end._replace(value=_from_torch(end.value)) for name, end in ends_of(state).items()}, False)


def _placing_in(room: "torch.UntypedStorage") -> "Callable[[torch.UntypedStorage, str], torch.UntypedStorage]":
    """torch cannot map its old format, but reads each storage into the memory that `map_location` gives it."""
    used = 0

    def place(storage: "torch.UntypedStorage", device: str) -> "torch.UntypedStorage":
        nonlocal used
        start = used + -used % 16
        used = start + storage.nbytes()
        return cast("torch.UntypedStorage", room[start:used])

    return place


def _from_torch(leaf: Any) -> object:
    if not kinds.is_torch(leaf):
        return leaf
    if leaf.is_quantized:
        return Deferred(leaf.nbytes, leaf.dequantize)
    dtype = str(leaf.dtype).removeprefix("torch.")
    if dtype in ELEMENTS:
        return leaf
    byte = require("torch").uint8
    return Deferred(leaf.nbytes, lambda: Bits(dtype, tuple(leaf.shape), leaf.detach().ravel().view(byte).numpy()))
