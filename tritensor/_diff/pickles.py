"""What a pickle may name, and the inert stand-ins that it gets for classes whose own loading is not to be trusted."""

import datetime
import io
from argparse import Namespace
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np

from tritensor._caches import CACHE_SIZE
from tritensor._diff.files import Refusal
from tritensor._diff.numpy_files import check_holds_no_objects, leaf_of


def refusal(name: str) -> Refusal:
    return Refusal(f"holds a pickled {name}, and loading that could run code; save tensors and plain values alone")


@dataclass(eq=False, init=False)
class StandIn:
    """Keeps what a pickle passes to a class or a function, and does nothing with it."""

    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> "StandIn":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state


@lru_cache(CACHE_SIZE)
def stand_in_for(name: str) -> type[StandIn]:
    return type(name, (StandIn,), {})


class Pickled:
    """Stands in for one of NumPy's objects. NumPy's own loading can be made to take a file's bytes for pointers."""

    value: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments


class _Dtype(Pickled):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        code = self.arguments[0]
        _, byte_order, subarray, names, fields, itemsize, *_, extra = state
        dtype: np.dtype[Any]
        if subarray:
            dtype = np.dtype((subarray[0].value, subarray[1]))
        elif names:
            formats, offsets = [fields[name][0].value for name in names], [fields[name][1] for name in names]
            dtype = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize})
        elif code in ("M8", "m8"):
            _, (unit, count, *_) = extra
            dtype = np.dtype(f"{byte_order}{code}[{count}{unit.decode()}]")
        else:
            dtype = np.dtype(object if code.startswith("O") else byte_order + code)
        check_holds_no_objects(dtype)
        self.value = dtype


class _Array(Pickled):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran_order, data = state
        self.value = leaf_of(np.ndarray(shape, _dtype_of(dtype), data, order="F" if fortran_order else "C"))


def _scalar(dtype: object, data: bytes) -> object:
    array = np.ndarray((), _dtype_of(dtype), data)
    leaf = leaf_of(array)
    # A number may be a key, which an array cannot be.
    return array[()] if leaf is array else leaf


def _dtype_of(pickled: object) -> np.dtype[Any]:
    if not (isinstance(pickled, _Dtype) and isinstance(pickled.value, np.dtype)):
        raise refusal("array with no dtype")
    check_holds_no_objects(pickled.value)
    return pickled.value


def _allowed() -> dict[str, Any]:
    # Their constructors only hold values.
    plain = Namespace, SimpleNamespace, bytes, frozenset, range, slice, io.BytesIO
    times = datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone
    allowed: dict[str, Any] = {f"{each.__module__}.{each.__name__}": each for each in (*plain, *times)}
    paths = {"PosixPath": type(Path()), "PurePosixPath": PurePosixPath, "WindowsPath": PureWindowsPath}
    for module in "pathlib", "pathlib._local":  # the second is Python 3.13's
        allowed |= {f"{module}.{name}": each for name, each in paths.items()}
    allowed |= {"numpy.dtype": _Dtype, "numpy.ndarray": stand_in_for("numpy.ndarray")}
    for module in "numpy.core.multiarray", "numpy._core.multiarray":  # NumPy 1's and NumPy 2's
        allowed |= {f"{module}._reconstruct": _Array, f"{module}.scalar": _scalar}
    generators = (
        "torch._C.Generator",
        "random.Random",
        *(f"numpy.random._pickle.__{kind}_ctor" for kind in ("generator", "bit_generator", "randomstate")),
        *(f"numpy.random._{kind.lower()}.{kind}" for kind in ("MT19937", "PCG64", "Philox", "SFC64")),
        "numpy.random._pcg64.PCG64DXSM",
        "numpy.random.bit_generator.SeedSequence",
        "numpy.random.bit_generator.__pyx_unpickle_SeedSequence",
    )
    return allowed | {name: stand_in_for(name) for name in generators}


# What training scripts save beside their weights, beyond what torch allows: from a name in a pickle to what it gets.
ALLOWED = _allowed()
