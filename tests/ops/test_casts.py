"""Casts against CPU torch, and against plain Python where torch leaves the result undefined."""

import math

import numpy as np
import pytest
import torch

import tritensor as tt
from tests.helpers import COMPLEX, DTYPES, FLOATS, INTEGERS, Path, assert_same_values, host, np_dtype, random_bits
from tritensor._executors.selection import using
from tritensor._executors.triton_path.interpreter import InterpreterExecutor


def samples(dtype):
    """Every 8-bit value; of wider dtypes, random bits and the neighbours of every tie and limit."""
    size = np_dtype(dtype).itemsize
    if size == 1:
        return np.arange(256, dtype=np.uint8).view(np_dtype(dtype))
    if dtype in COMPLEX:
        parts = samples(f"float{4 * size}")
        pairs = np.stack([parts, np.roll(parts, 7)], axis=1)
        pairs[::3, 0] = pairs[::5, 1] = 0
        return pairs.view(dtype).reshape(-1)
    if dtype in INTEGERS:
        ties = [
            2**k + 2**j + d for k in range(63) for j in (k - 8, k - 11, k - 24, k - 53, 0) if j >= 0 for d in (-1, 0, 1)
        ]
        edges = np.array([0, *ties, *(-tie for tie in ties)]).astype(dtype)
    else:
        steps = [1, 1 + 2**-3, 1 + 2**-4, 1 + 3 * 2**-4, 1 + 2**-8, 1 + 2**-11, 1.5, 1.75, 1.8125, 1.875, 2 - 2**-11]
        powers = [
            -149,
            -134,
            -133,
            -126,
            -25,
            -24,
            -17,
            -16,
            -15,
            -14,
            -10,
            -9,
            -7,
            -6,
            -1,
            0,
            7,
            8,
            15,
            16,
            31,
            32,
            63,
            64,
            127,
        ]
        near = [
            step * 2.0**power * nudge
            for step in steps
            for power in powers
            for nudge in (1, 1 + 2**-23, 1 - 2**-24, 1 + 2**-40)
        ]
        values = np.array([0, math.inf, math.nan, *near])
        with np.errstate(all="ignore"):
            edges = np.concatenate([values, -values]).astype(np_dtype(dtype))
    return np.concatenate([edges, random_bits(512, dtype)])


def reference(values, target):
    x = Path("numpy").torch(values)
    if x.dtype == torch.bool:
        x = x.view(torch.uint8) != 0
    if values.dtype.name in FLOATS and target in INTEGERS:
        limits = np.iinfo(target)
        numbers = [0 if math.isnan(value) else min(max(value, limits.min), limits.max) for value in x.double().tolist()]
        return np.array([int(number) for number in numbers], target)
    if values.dtype.name in FLOATS[:4] or target in FLOATS[:4]:
        x = x.float()
    if target == "float8_e4m3fn":
        # torch before 2.13 overflows to NaN.
        x = x.clamp(-448, 448)
    return host(x.to(getattr(torch, target)))


def targets_of(source):
    return [target for target in DTYPES if target != source and (source not in COMPLEX or target in ["bool", *COMPLEX])]


@pytest.mark.parametrize("source", DTYPES)
def test_every_pair_of_dtypes(path, size_class, source):
    values = samples(source)
    x = path.torch(values)
    for target in targets_of(source):
        assert_same_values(tt.copy(x, dtype=target), reference(values, target))


@pytest.mark.parametrize("source", ["float16", "bfloat16"])
@pytest.mark.parametrize("target", ["float8_e4m3fn", "float8_e5m2", "float32", "int16"])
def test_every_16_bit_float(path, source, target):
    values = np.arange(2**16, dtype=np.uint16).view(np_dtype(source))
    assert_same_values(tt.copy(path.torch(values), dtype=target), reference(values, target))


@pytest.mark.parametrize(
    ("source", "target"), [("float32", "float8_e4m3fn"), ("float8_e4m3fn", "float32"), ("float32", "float8_e5m2")]
)
def test_float8_on_a_card_that_lacks_it(source, target):
    values = samples(source)
    with using(InterpreterExecutor("sm_80")):
        assert_same_values(tt.copy(values, dtype=target), reference(values, target))


@pytest.mark.parametrize("target", ["float32", "int8"])
def test_complex_to_real_is_refused(path, target):
    with pytest.raises(TypeError, match=f"complex64 to {target}"):
        tt.copy(path.torch([1j], "complex64"), dtype=target)
    with pytest.raises(TypeError, match=f"complex64 to {target}"):
        tt.copy(path.torch(np.zeros(0), "complex64"), out=path.torch(np.zeros(0), target))


@pytest.mark.parametrize("dtype", COMPLEX)
@pytest.mark.parametrize("target", COMPLEX)
def test_lazy_conj_and_neg_bits(path, size_class, dtype, target):
    values = (np.arange(120).reshape(10, 12) * (1 + 2j) + 1j).astype(dtype)
    z = path.torch(values)

    result = tt.flip(z.conj().T, 0, dtype=target, memory_format="contiguous")
    assert not result.is_conj()
    assert_same_values(result, values.conj().T[::-1].astype(target))
    assert_same_values(tt.copy(z.conj().imag), -values.imag)
    assert_same_values(tt.copy(torch._neg_view(z.conj())), -values.conj())

    out = path.torch(np.zeros_like(values), target)
    tt.copy(z, out=out.conj())
    assert_same_values(out, values.conj().astype(target))
    tt.copy(z.conj(), out=out.conj())
    assert_same_values(out, values.astype(target))


def test_conjugating_in_place(path):
    z = path.torch([1 + 2j, 3 - 4j], "complex64")
    assert tt.copy(z.conj(), out=z).tolist() == [1 - 2j, 3 + 4j]


def test_negated_integers(path):
    assert tt.copy(torch._neg_view(path.torch([1, -2], "int16")), dtype="float32").tolist() == [-1, 2]
