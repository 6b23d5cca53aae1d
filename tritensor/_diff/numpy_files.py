"""Reading .npy and .npz files."""

import io
import math
import zipfile
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tritensor._comparing.states import by_name, ends_of
from tritensor._diff import files
from tritensor._diff.files import Archive, Bytes, Contents, Refusal, about, check_accounted, parsing
from tritensor._diff.leaves import Deferred, bits_of
from tritensor._layout.layout import Ints
from tritensor._plan.elements import ELEMENTS

_LONGEST_HEADER = 2**20


def read_npy(path: Path) -> Contents:
    leaf, accounted = _npy(files.mapped(path))
    return Contents(ends_of(leaf), accounted)


def read_npz(path: Path, archive: Archive) -> Contents:
    leaves, accounted = [], archive.headers
    for member, stored in archive.members:
        if member.compress_type == zipfile.ZIP_STORED:
            leaf, size = _npy(stored)
        else:
            leaf, size = Deferred(member.file_size, partial(_unpacked, path, archive.reader, member)), len(stored)
        leaves.append((member.filename.removesuffix(".npy"), leaf))
        accounted += size
    return Contents(ends_of(by_name(leaves)), accounted)


def leaf_of(array: NDArray[Any]) -> object:
    if array.dtype.kind in "US" and not array.shape:
        return array.item()  # np.savez makes an array of every string
    if array.dtype.name not in ELEMENTS:
        return Deferred(array.nbytes, partial(bits_of, array))
    return array if array.dtype.isnative else Deferred(array.nbytes, partial(_in_native_order, array))


def check_holds_no_objects(dtype: np.dtype[Any]) -> None:
    if dtype.hasobject:
        raise Refusal("holds a pickled array, and loading that could run code; save numbers, not objects")


def _unpacked(path: Path, reader: zipfile.ZipFile, member: zipfile.ZipInfo) -> object:
    with about(path):
        with parsing(".npz"), reader.open(member) as stream:
            if member.file_size > files.MOST_IN_MEMORY:
                data = files.spilled(iter(partial(stream.read, files.CHUNK_BYTES), b""))
            else:
                data = np.frombuffer(stream.read(), np.uint8)
        leaf, accounted = _npy(data)
        check_accounted(len(data), accounted)
    return leaf


def _npy(data: Bytes) -> tuple[object, int]:
    """A view of the first array in these bytes, and where it ends."""
    header = files.stream_of(data)
    with parsing(".npy"):
        shape, fortran_order, dtype = _read_header(header)
    check_holds_no_objects(dtype)
    needed, values = math.prod(shape) * dtype.itemsize, data[header.tell() :]
    if len(values) < needed:
        raise ValueError(f"is truncated: an array of shape {shape} needs {needed:,} bytes, and has {len(values):,}")
    return leaf_of(np.ndarray(shape, dtype, values, order="F" if fortran_order else "C")), header.tell() + needed


def _read_header(stream: IO[bytes]) -> tuple[Ints, bool, np.dtype[Any]]:
    version, _ = np.lib.format.read_magic(stream)
    if version == 3:  # version 2 in UTF-8, for which NumPy has no public reader
        text = stream.read(int.from_bytes(stream.read(4), "little")).decode().encode("ascii", "backslashreplace")
        stream = io.BytesIO(len(text).to_bytes(4, "little") + text)
    read = np.lib.format.read_array_header_1_0 if version == 1 else np.lib.format.read_array_header_2_0
    return read(stream, max_header_size=_LONGEST_HEADER)


def _in_native_order(array: NDArray[Any]) -> NDArray[Any]:
    native = np.ndarray(array.shape, array.dtype.newbyteorder("="), files.room_for(array.nbytes), strides=array.strides)
    np.copyto(native, array)
    return native
