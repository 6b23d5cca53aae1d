"""Workloads as calls at full size. Their memory is real, but only the pages that get touched are ever mapped."""

import mmap

import numpy as np

import tritensor as tt


def call_of(workload):
    """The function, its arguments and its options. Arrays hold zeros, but that half of the samples are chosen."""
    function, arguments, options = workload.case().dry_call()
    options = {name: _backed(value) for name, value in options.items()}
    if (chosen := options.get("samples")) is not None:
        chosen.numpy()[:] = np.random.default_rng(0).permutation(len(chosen)) % 2
    return function, _backed(arguments), options


def zeros(count, dtype):
    """They start on a page, so they are as aligned as a GPU's allocator would make them."""
    dtype = np.dtype(dtype)
    return np.frombuffer(mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE), dtype)


def _backed(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_backed, value))
    if not isinstance(value, tt.Tensor):
        return value
    last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True) if stride > 0)
    buffer = tt.wrap(zeros(value.storage_offset() + last + 1, str(value.dtype)))
    return buffer.as_strided(value.shape, value.stride(), value.storage_offset())
