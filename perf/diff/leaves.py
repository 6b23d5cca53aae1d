"""Leaves as they come out of a file."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO

import numpy as np
from numpy.typing import NDArray

import tritensor as tt
from tritensor._layout.layout import Ints

Bytes = NDArray[np.uint8]

CHUNK_BYTES = 2**20


class Deferred:
    """A leaf that takes memory to load, so that it is loaded only while it is compared."""

    def __init__(self, nbytes: int, load: Callable[[], object]) -> None:
        self.nbytes, self.load = nbytes, load


class Bits:
    """An array of a dtype that tritensor has no numbers for, such as text or float4. Equal bytes are equal."""

    def __init__(self, dtype: str, shape: Ints, data: Bytes) -> None:
        self.dtype, self.shape, self.data, self.nbytes = dtype, shape, data, data.nbytes

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Bits):
            return False
        return (self.dtype, self.shape) == (other.dtype, other.shape) and tt.equal(self.data, other.data)

    def __repr__(self) -> str:
        return f"{self.dtype} {self.shape} with bytes {tt.fingerprint(self.data)[:12]}"


def spilled(chunks: Iterable[bytes]) -> Bytes:
    """Mapped from a temporary file, whose pages the system can drop when memory is short."""
    with tempfile.TemporaryFile() as file:
        file.writelines(chunks)
        file.flush()
        return np.memmap(file, np.uint8, "r+")


def chunks_of(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(stream.read, CHUNK_BYTES), b"")
