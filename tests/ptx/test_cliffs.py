"""The cliff measure on calls whose counts follow from their layout, and the built-in workloads held to it."""

import json

import pytest
from click.testing import CliRunner

import tritensor as tt
from tests.ptx import cliffs
from tests.ptx.calls import zeros
from tritensor.perf.workloads import select

KNOWN_CLIFFS = {
    "small_conv_weight_flip_transpose": pytest.mark.xfail(
        reason="too small for `boxes`, so its loads scatter", raises=AssertionError, strict=True
    )
}


@pytest.mark.exhaustive
@pytest.mark.every_triton
@pytest.mark.parametrize(
    "workload", [pytest.param(each, id=each.name, marks=KNOWN_CLIFFS.get(each.name, ())) for each in select()]
)
def test_no_built_in_workload_is_on_a_cliff(workload):
    usage = cliffs.measure_workload(workload)
    assert usage.kernels
    assert not usage.cliffs, usage


def test_a_plain_copy_takes_a_wavefront_a_line():
    usage = cliffs.measure(tt.copy, zeros(2**24, "float32"))
    # 13 bytes a cycle, in lines of 128.
    assert (usage.l1, usage.fetched, usage.sent, usage.cliffs) == (pytest.approx(0.102, abs=0.001), 1, 1, [])


def test_the_command_fails_on_a_cliff(tmp_path):
    """Each 4-byte item that is written lies in a sector of its own."""
    row = {"name": "sparse", "shape": [2**20], "dtype": "float32", "out_strides": [16]}
    (file := tmp_path / "mine.json").write_text(json.dumps({"version": 2, "workloads": [row]}))
    result = CliRunner().invoke(cliffs.main, [str(file)])
    assert result.exit_code == 1
    assert result.output.splitlines()[1].split()[3:5] == ["1.00", "8.00"]
    assert "1 of 1 on a cliff" in result.output
