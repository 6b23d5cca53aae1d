"""Opening one checkpoint file. Its first bytes tell the format, arrays are mapped, and no code in it is run."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tritensor._arrays.dtypes import numpy_dtype
from tritensor._comparing.states import ends_of
from tritensor._diff import files
from tritensor._diff.files import Bytes, Checkpoint, Contents, first_line
from tritensor._diff.leaves import Bits
from tritensor._diff.numpy_files import read_npy, read_npz
from tritensor._diff.torch_files import read_old_torch, read_torch
from tritensor._optional import require
from tritensor._plan.elements import ELEMENTS

# The number that torch.save pickled first, before it wrote zip files.
_OLD_TORCH = 0x1950A86A20F9469CFC6C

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


def read_file(path: Path) -> Checkpoint:
    head = files.head_of(path)
    if not (read := reader_for(head)):
        raise ValueError(_why_unknown(head))
    contents = read(path)
    files.check_accounted(files.size_of(path), contents.accounted)
    return Checkpoint(contents.ends, contents.flat, [path])


def reader_for(head: bytes) -> Callable[[Path], Contents] | None:
    # First, since its header's length could begin like any other format.
    if head[4:9] == b"\0\0\0\0{":
        return _safetensors
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return read_npy
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        return _zip
    if _OLD_TORCH.to_bytes(10, "little") in head or head.startswith(b"L%d" % _OLD_TORCH):
        return read_old_torch
    return None


def _why_unknown(head: bytes) -> str:
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer; fetch the checkpoint with git lfs pull"
    if len(head) < 9:
        return f"is truncated: it has only {len(head)} bytes" if head else "is empty"
    return "has an unknown format; use safetensors, torch.save, .npy or .npz, or a folder or index of shards"


def _zip(path: Path) -> Contents:
    data = files.mapped(path)
    archive = files.open_archive(data)
    if all(member.filename.endswith(".npy") for member, _ in archive.members):
        return read_npz(path, archive)
    # Given that name, torch.load would take the file for safetensors.
    return read_torch(data if path.suffix == ".safetensors" else path, archive)


def _safetensors(path: Path) -> Contents:
    library = require("safetensors")
    # The library checks the header against the file. It hands out only copies, so the arrays are mapped here.
    try:
        with library.safe_open(path, "numpy"):
            whole = files.mapped(path)
    except library.SafetensorError as error:
        if "unknown variant" in str(error):
            raise ValueError(f"has a dtype that this safetensors does not know: {first_line(error)}") from None
        raise ValueError(f"is a truncated or damaged safetensors file: {first_line(error)}") from None
    start = 8 + int.from_bytes(whole[:8].tobytes(), "little")
    header, values = json.loads(whole[8:start].tobytes()), whole[start:]
    header.pop("__metadata__", None)
    leaves, accounted = {}, start
    for name, entry in sorted(header.items()):
        data = values[slice(*entry["data_offsets"])]
        leaves[name] = _safetensors_leaf(entry["dtype"], tuple(entry["shape"]), data)
        accounted += len(data)
    return Contents(ends_of(leaves), accounted)


def _safetensors_leaf(code: str, shape: tuple[int, ...], data: Bytes) -> object:
    if code == "F4" and shape and shape[-1] % 2 == 0:  # torch counts a pair of them as one element
        shape = *shape[:-1], shape[-1] // 2
        return Bits("float4_e2m1fn_x2", shape, data.view(np.int8).reshape(shape))
    dtype = _SAFETENSORS_DTYPES.get(code, code)
    return np.ndarray(shape, numpy_dtype(dtype), data) if dtype in ELEMENTS else Bits(dtype, shape, data)
