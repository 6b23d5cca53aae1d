"""Reading what torch.save writes, with torch's own loader for files that are not trusted."""

import io
import pickletools
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

from tritensor._arrays import kinds
from tritensor._comparing.states import End, by_name, container_of, ends_of, items_of
from tritensor._diff import files, pickles
from tritensor._diff.files import Archive, Bytes, Contents, Refusal, first_line, parsing
from tritensor._diff.leaves import Bits, Deferred, as_numpy, view_of
from tritensor._optional import require
from tritensor._plan.elements import ELEMENTS

# Members in which torch notes how it wrote the file.
_HEADERS = {"version", "byteorder", ".format_version", ".storage_alignment", ".data/version", ".data/serialization_id"}
_LARGEST_DENSE = 2**32
_DTENSOR = (
    "holds a DTensor, which is only one rank's part; save its .full_tensor(), or use torch.distributed.checkpoint"
)


def read_torch(source: Path | Bytes, archive: Archive) -> Contents:
    """Tensors are mapped from a path, and copied out of bytes."""
    members = {member.filename.partition("/")[2]: stored for member, stored in archive.members}
    if "constants.pkl" in members:
        raise ValueError("is a TorchScript program, which is code; save its state_dict() with torch.save")
    if "data.pkl" not in members:
        raise ValueError("has an unknown format: it is a zip file, but not one from torch.save or np.savez")
    if any(member.compress_type != zipfile.ZIP_STORED for member, _ in archive.members):
        raise ValueError("is a torch.save file that has been zipped again; load it, and save it with torch.save")
    pickle = io.BytesIO(members["data.pkl"].data)
    protocol = _skip_pickle(pickle)
    headers = archive.headers + pickle.tell() + sum(len(members[name]) for name in _HEADERS & members.keys())
    ends, stored = _load(source if isinstance(source, Path) else files.stream_of(source), protocol)
    return Contents(ends, headers + stored, flat=False)


def read_old_torch(path: Path) -> Contents:
    """torch cannot map its old format, but reads each storage into the memory that `map_location` gives it."""
    torch, size = require("torch"), files.size_of(path)
    room = torch.from_numpy(files.room_for(size)).untyped_storage()
    with path.open("rb") as file:
        # Three pickles of facts, the state, and the order of the storages. Each storage then follows its length.
        protocol = max(_skip_pickle(file) for _ in range(5))
        headers, values, used = file.tell(), 0, 0

        def place(storage: Any, device: str) -> Any:
            nonlocal headers, values, used
            headers, values = headers + 8, values + storage.nbytes()
            if headers + values > size:
                raise Refusal(f"is truncated: its tensors need more than the {size:,} bytes that it has")
            start = used + -used % 16
            used = start + storage.nbytes()
            return room[start:used]

        file.seek(0)
        ends, stored = _load(file, protocol, place)
    return Contents(ends, headers + min(stored, values), flat=False)


def _skip_pickle(stream: IO[bytes]) -> int:
    """Its protocol. Once this has passed, an error of torch's does not mean that the file is damaged."""
    with parsing("torch.save"):
        protocols = [argument for step, argument, _ in pickletools.genops(stream) if step.name == "PROTO"]
    return cast(int, protocols[0]) if protocols else 0


def _load(source: Path | IO[bytes], protocol: int, map_location: Any = "cpu") -> tuple[dict[str, End], int]:
    """The leaves, and the bytes in the storages that they are views of."""
    torch = require("torch")
    allowed = [(each, name) for name, each in pickles.ALLOWED.items()] + [torch.torch_version.TorchVersion]
    # Warnings about a file's pickle protocol or storage classes are nothing that this user can act on.
    with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(allowed):
        try:
            state = torch.load(source, map_location=map_location, weights_only=True, mmap=isinstance(source, Path))
        except (OSError, MemoryError, Refusal):
            raise
        except Exception as error:
            raise _explained(error, protocol) from None
        ends = _ends_with_attributes(state)
        storages = {each.data_ptr(): each.nbytes() for end in ends.values() for each in _storages(end.value)}
        return {name: End(_leaf(name, end.value), end.last) for name, end in ends.items()}, sum(storages.values())


def _explained(error: Exception, protocol: int) -> ValueError:
    if "DTensor" in str(error):
        return ValueError(_DTENSOR)
    if refused := re.search(r"GLOBAL ([\w.]+)", str(error)):
        return pickles.refusal(refused[1])
    if "Unsupported operand" in str(error) and protocol != 2:
        return ValueError(
            f"was saved with pickle_protocol={protocol or '0 or 1'}, which torch loads only by letting it run code; "
            "save it with the default protocol"
        )
    cause = str(error).partition("WeightsUnpickler error:")[2] or error
    return ValueError(f"is not loaded by torch with weights_only=True: {first_line(cause)}")


def _ends_with_attributes(state: object) -> dict[str, End]:
    """A tensor and an OrderedDict are saved with their attributes, which become leaves too."""
    for container in _containers(state):
        if isinstance(container, OrderedDict) and (attributes := _attributes(container)):
            container["__dict__"] = attributes
    ends = ends_of(state)
    tensors = {name: end.value for name, end in ends.items() if kinds.is_torch(end.value)}
    attributes = {name: found for name, tensor in tensors.items() if (found := _attributes(tensor))}
    return by_name([*ends.items(), *ends_of(attributes).items()]) if attributes else ends


def _attributes(value: object) -> dict[str, object]:
    """Without the notes that libraries leave unasked: a state_dict's `_metadata`, and flags such as `_is_buffer`."""
    if kinds.is_dtensor(value):
        raise ValueError(_DTENSOR)
    return {name: each for name, each in vars(value).items() if name != "_metadata" and not name.startswith("_is_")}


def _containers(state: object) -> Iterator[object]:
    pending, seen = [state], set()
    while pending:
        if id(value := pending.pop()) not in seen and container_of(value):
            seen.add(id(value))
            yield value
            pending += (each for _, each in items_of(value))


def _storages(leaf: Any) -> list[Any]:
    torch = require("torch")
    if torch.is_storage(leaf):
        return [leaf.untyped()]
    if not kinds.is_torch(leaf) or leaf.is_meta:
        return []
    if leaf.is_nested:
        raise ValueError("holds a nested tensor, which is not compared; save its .unbind()")
    if leaf.layout == torch.sparse_coo:
        parts = [leaf._indices(), leaf._values()]
    elif leaf.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [leaf.crow_indices(), leaf.col_indices(), leaf.values()]
    elif leaf.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [leaf.ccol_indices(), leaf.row_indices(), leaf.values()]
    elif leaf.is_quantized and leaf.qscheme() != torch.per_tensor_affine:
        parts = [leaf, leaf.q_per_channel_scales(), leaf.q_per_channel_zero_points()]
    else:
        parts = [leaf]
    return [part.untyped_storage() for part in parts]


def _leaf(name: str, value: Any) -> object:
    torch = require("torch")
    if isinstance(value, pickles.Pickled):
        return value.value
    if isinstance(value, io.BytesIO):
        return value.getvalue()
    if torch.is_storage(value):
        value = torch.empty(0, dtype=getattr(value, "dtype", torch.uint8)).set_(value.untyped())
    if not kinds.is_torch(value):
        return value
    if value.is_meta or value.layout != torch.strided:
        return Deferred(0, partial(_dense, name, value), id(value))
    if value.is_quantized:
        return Deferred(value.nbytes, value.dequantize, view_of(value))
    if str(value.dtype).removeprefix("torch.") in ELEMENTS:
        return value
    return Deferred(value.nbytes, partial(_bits, value), view_of(value))


def _dense(name: str, tensor: Any) -> object:
    """Its refusals wait until the leaf is compared, so that --ignore can avoid them."""
    if tensor.is_meta:
        raise ValueError(f"{name!r} was saved from the meta device, and has no values; leave it out with --ignore")
    if tensor.numel() * tensor.element_size() > _LARGEST_DENSE:
        raise ValueError(f"{name!r} is sparse, and over 4 GiB when dense; leave it out with --ignore")
    return tensor.to_dense()


def _bits(tensor: Any) -> Bits:
    torch = require("torch")
    words = tensor.detach().resolve_conj().view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return Bits(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), as_numpy(words))
