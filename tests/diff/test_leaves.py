"""Whatever torch.save and np.savez can write is compared, or refused for its true cause."""

import datetime
import io
import random
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.diff.diffing import WRITERS, diff, differences, leaves, refusal

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def with_noise_in_the_padding(values, dtype):
    """As np.empty leaves it."""
    array = np.frombuffer(bytearray(random.randbytes(len(values) * np.dtype(dtype).itemsize)), dtype)
    if array.dtype.names:
        for name in array.dtype.names:
            array[name] = values
        return array
    return np.positive(np.array(values, dtype), out=array)


ARRAYS = {
    "float32": lambda k: np.array([[1, k], [np.nan, 4]], np.float32, order="F"),
    "big-endian": lambda k: np.array([1, k], ">i4"),
    "longdouble": lambda k: with_noise_in_the_padding([np.nan, 1 + k * np.finfo(np.longdouble).eps], np.longdouble),
    "clongdouble": lambda k: with_noise_in_the_padding([1j * k], np.clongdouble),
    "record": lambda k: with_noise_in_the_padding([1, k], np.dtype("u1,f8,g", align=True)),
    "nested record": lambda k: np.array([((1, k), (2,))], [("a", "i2", 2), ("\u03b2", [("c", ">f4")])]),
    "wide record": lambda k: np.full(1, k, [(f"column {n}", "u1") for n in range(600)]),
    "dates": lambda k: np.array([k, "NaT"], "M8[15s]"),
    "text": lambda k: np.array(["a", str(k)]),
    "empty text": lambda k: np.empty((0, k), "U3"),
    "float64": np.float64,
    "bool": lambda k: np.bool_(k % 2),
    "str": np.str_,
    "long scalar": np.longdouble,
    "duration": lambda k: np.timedelta64(k, "ms"),
}
OTHERS = {
    "legacy state": lambda k: np.random.RandomState(k).get_state(),
    "generator state": lambda k: np.random.default_rng(k).bit_generator.state,
    "generator": np.random.default_rng,
    "philox": lambda k: np.random.Generator(np.random.Philox(k)),
    "RandomState": np.random.RandomState,
    "Random": random.Random,
    "torch generator": lambda k: torch.Generator().manual_seed(k),
    "numpy key": lambda k: {np.int64(3): k, np.str_("a"): np.ones(0)},
    "numpy dtype": lambda k: np.dtype(f"u{k}"),
    "storage": lambda k: torch.tensor([1, k]).untyped_storage(),
    "typed storage": lambda k: torch.tensor([1.0, k]).storage(),
    "coo": lambda k: (torch.eye(2) * k).to_sparse(),
    "csr": lambda k: (torch.eye(2) * k).to_sparse_csr(),
    "bsc": lambda k: (torch.eye(2) * k).to_sparse_bsc(1),
    "quantized": lambda k: torch.quantize_per_tensor(torch.ones(2) * k, 0.5, 0, torch.qint8),
    "by channel": lambda k: torch.quantize_per_channel(
        torch.eye(2) * k, torch.ones(2), torch.ones(2).long(), 0, torch.qint8
    ),
    "complex32": lambda k: torch.tensor([[1j, k]] * 2).chalf().t().conj(),
    "conjugate": lambda k: torch.tensor(k * 1j).conj(),
    "bits": lambda k: torch.tensor(k, dtype=torch.uint8).view(torch.bits8),
    "parameter": lambda k: torch.nn.Parameter(torch.ones(2) * k),
    "version": lambda k: torch.torch_version.TorchVersion(f"2.{k}"),
    "device": lambda k: torch.device("cuda", k),
    "buffer": lambda k: io.BytesIO(bytes(k)),
    "bytes": lambda k: [b"", bytes(k)],
    "time": lambda k: datetime.datetime(2020, 1, k, tzinfo=datetime.UTC),
    "frozenset": lambda k: frozenset([k]),
    "range": range,
}


def statuses(write, make):
    with warnings.catch_warnings(action="ignore"):
        for name, k in ("one", 1), ("again", 1), ("two", 2):
            write({"x": make(k)}, name)
    results = [diff("one", other) for other in ("again", "two")]
    return [result.stderr or result.exit_code for result in results]


def savez(state, path):
    with open(path, "wb") as file:
        np.savez(file, **state)


@pytest.mark.parametrize("kind", [*ARRAYS, *OTHERS])
def test_what_torch_saves(kind):
    assert statuses(torch.save, (ARRAYS | OTHERS)[kind]) == [0, 1]


@pytest.mark.parametrize("kind", ["float32", "torch generator", "typed storage", "coo", "csr", "by channel"])
def test_what_torch_saves_in_its_old_format(kind):
    assert statuses(WRITERS["old torch"], (ARRAYS | OTHERS)[kind]) == [0, 1]


@pytest.mark.parametrize("kind", ARRAYS)
def test_what_numpy_saves(kind):
    assert statuses(savez, ARRAYS[kind]) == [0, 1]
    torch.save({"x": ARRAYS[kind](1)}, "pickled")
    assert [diff("pickled", other).exit_code for other in ("one", "two")] == [0, 1]


def test_float4_in_two_formats():
    packed = torch.arange(6, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    save_file({"w": packed.view(2, 3)}, "safe")
    for name, leaf in {"same": packed.view(2, 3), "shape": packed.view(3, 2), "dtype": torch.ones(2, 3)}.items():
        for kind in "torch", "distributed":
            WRITERS[kind]({"w": leaf}, f"{name} {kind}")
            assert differences(f"{name} {kind}", "safe") == ({} if name == "same" else {"w": name})


def test_a_flag_differs_under_any_tolerance():
    for flag in True, False:
        torch.save({"nesterov": flag}, str(flag))
    assert differences("True", "False", "--atol=1") == {"nesterov": "values"}


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize(
    ("make", "protocol", "cause"),
    [
        (lambda: torch.ones(2), 4, "pickle_protocol=4"),
        (lambda: torch.ones(2), 5, "pickle_protocol=5"),
        (lambda: torch.ones(2), 1, "pickle_protocol=0 or 1"),
        (lambda: b"abc", 3, "pickle_protocol=3"),
        (lambda: 2**4000, 2, "weights_only"),
        (lambda: defaultdict(list), 2, "collections.defaultdict"),
        (lambda: np.array([None]), 2, "pickled array"),
        (lambda: np.zeros(1, "u1,O"), 2, "pickled array"),
        (lambda: torch.ones(2, device="meta"), 2, "meta device"),
        (lambda: torch.nested.nested_tensor([torch.ones(2)]), 2, "nested tensor"),
        (lambda: torch.sparse_coo_tensor([[0]], [1.0], [2**40]), 2, "sparse"),
    ],
)
def test_a_sound_file_is_refused_for_its_true_cause(make, protocol, cause, old):
    if old and cause == "nested tensor":
        cause = "not loaded by torch"  # which builds the tensor before it has read the sizes
    with warnings.catch_warnings(action="ignore"):
        torch.save({"x": make()}, "file", pickle_protocol=protocol, _use_new_zipfile_serialization=not old)
    message = refusal("file", "file")
    assert (cause in message, "damaged" in message, "truncated" in message) == (True, False, False), message


def test_a_file_saved_with_no_checksums():
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.ones(2), "file")
    finally:
        torch.serialization.set_crc32_options(True)
    assert diff("file", "file").exit_code == 0


def test_a_dtype_that_safetensors_does_not_know():
    save_file({"w": torch.ones(1)}, "file")
    Path("file").write_bytes(Path("file").read_bytes().replace(b"F32", b"G32"))
    assert "does not know" in refusal("file", "file")


def test_numpy_never_takes_bytes_for_objects():
    class Forged:
        def __reduce__(self):
            return np.ndarray, ((1,), "O", b"\1" * 8)

    torch.save({"x": Forged()}, "file")
    assert "x.arguments.1" in leaves("file", "file")
