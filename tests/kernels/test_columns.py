"""Fingerprints of arrays whose row-major order is not their order in memory."""

import numpy as np
import pytest

import tritensor as tt
from tests import references
from tests.helpers import random_bits
from tests.kernels.cases import on_path
from tests.marks import matrix
from tests.ptx import cliffs
from tests.ptx.calls import zeros
from tritensor._comparing.summaries import Shard, summarise

large = pytest.mark.parametrize("size_class", ["large"], indirect=True)

VIEWS = {
    "aligned": ((48, 36), np.transpose),
    "odd": ((67, 35), np.transpose),
    "odd height": ((2, 49, 12), lambda x: x.transpose(0, 2, 1)),
    "filters": ((5, 3, 3, 8), lambda x: x.transpose(0, 3, 1, 2)),
    "quarter turn": ((50, 20), np.rot90),
    "the other way": ((50, 20), lambda x: np.rot90(x, -1)),
    "cropped": ((9, 45), lambda x: x[1:, 2:-2]),
    "broadcast": ((21, 1), lambda x: np.broadcast_to(x, (21, 40))),
}


@large
@pytest.mark.parametrize("dtype", matrix(["bool", "uint8", "bfloat16", "float32"], quick=["bfloat16"]))
@pytest.mark.many_kernels
def test_each_kind_of_column(path, size_class, index_bits, dtype):
    for shape, view in VIEWS.values():
        x = view(random_bits(shape, dtype).copy())
        assert tt.fingerprint(on_path(path, x)) == references.fingerprint(x)


@large
@pytest.mark.parametrize("path", ["compiled"], indirect=True)
@pytest.mark.parametrize(
    "case", matrix([("odd", "uint8"), ("odd height", "bfloat16"), ("aligned", "bool"), ("filters", "float32")])
)
def test_as_compiled_code(path, size_class, case):
    shape, view = VIEWS[case[0]]
    x = view(random_bits(shape, case[1]).copy())
    assert tt.fingerprint(on_path(path, x)) == references.fingerprint(x)


@large
@pytest.mark.many_kernels
def test_a_shard_may_start_or_end_inside_a_group(path, size_class):
    x = random_bits((64, 12), "uint8").copy().T
    cuts = {"left": range(19), "right": range(19, 64)}
    left, right = summarise(
        {
            name: Shard(on_path(path, x[:, cut.start : cut.stop]), x.shape, ((range(12),), (cut,)))
            for name, cut in cuts.items()
        }
    ).values()
    assert f"tt1:{left.plus([right]).digest.hex()}" == references.fingerprint(x)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((4096, 4096), "uint8"), ((4096, 4096), "float32"), ((4097, 4099), "bfloat16"), ((256, 49, 1024), "bfloat16")],
)
def test_a_transposed_array_is_on_no_cliff(shape, dtype):
    usage = cliffs.measure(tt.fingerprint, tt.wrap(zeros(np.prod(shape), dtype).reshape(shape)).mT)
    assert (usage.kernels, usage.cliffs) == (["fingerprint_columns"], [])
