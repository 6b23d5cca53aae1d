"""What a release stored still opens, and what was written against it still runs. Additions are allowed."""

import csv
import json
import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from click.testing import CliRunner
from triton.backends.compiler import GPUTarget

import tritensor as tt
from tests.helpers import assert_same_bits
from tests.promises import samples
from tritensor._triton import internals, tuning, tuning_file
from tritensor._triton.tuned import Tuned
from tritensor.kernels.schedule import Setting
from tritensor.perf.cli import main
from tritensor.perf.workloads import select

RELEASE = Path(__file__).parent / "785db7b"


def stored(name):
    return json.loads((RELEASE / name).read_text())


def test_pickled_tensors():
    tensors = pickle.loads((RELEASE / "tensors.pickle").read_bytes())
    assert tensors.keys() == samples.ARRAYS.keys()
    for name, tensor in tensors.items():
        assert type(tensor) is tt.Tensor
        assert_same_bits(tensor, samples.ARRAYS[name])
    assert tensors["turned"].stride() == (1, 12, 4)


def test_a_pickled_report():
    report = pickle.loads((RELEASE / "report.pickle").read_bytes())
    assert (report.differences, report.missing, report.unexpected) == ({"w": "values"}, ["lost"], ["extra"])
    assert report.comparisons == {"w": tt.Comparison(4, (1, 2, 0), 20.0, float("inf"), 24)}
    assert "lost" in str(report)


def test_fingerprints():
    assert {name: tt.fingerprint(state) for name, state in samples.STATES.items()} == stored("fingerprints.json")


def test_a_workload_file():
    rows = stored("workloads.json")["workloads"]
    for workload, row in zip(select(RELEASE / "workloads.json"), rows, strict=True):
        assert {field: getattr(workload, field) for field in row} == row


def test_built_in_workloads_keep_their_names_and_groups():
    assert stored("built_in.json").items() <= {each.name: each.group for each in select()}.items()


def test_results_keep_their_fields(tmp_path):
    options = "--peer=copy", "--peer=numpy", "--device=cpu", f"--json={tmp_path}/r.json", f"--csv={tmp_path}/r.csv"
    result = CliRunner().invoke(main, ["bench", str(RELEASE / "workloads.json"), *options])
    assert result.exit_code == 0, result.output

    old, new = stored("results.json"), json.loads((tmp_path / "r.json").read_text())
    assert (new["version"], old["machine"].keys() - new["machine"].keys()) == (old["version"], set())
    for was, now in zip(old["records"], new["records"], strict=True):
        for key, value in was.items():
            measured = isinstance(value, float) or key.endswith("peak_bytes")
            assert type(now[key]) is type(value) if measured else now[key] == value, key
    files = RELEASE / "results.csv", tmp_path / "r.csv"
    old_columns, new_columns = (next(csv.reader(file.read_text().splitlines())) for file in files)
    assert set(old_columns) <= set(new_columns)


@pytest.fixture
def tuning_path(tmp_path, monkeypatch):
    """The release's file, which gives 8 warps to all of its large workloads, as if for the Triton that is installed."""
    path = tmp_path / "tuning.json"
    path.write_text((RELEASE / "tuning.json").read_text().replace("3.9.0", triton.__version__))
    monkeypatch.setenv("TRITENSOR_TUNING_FILE", str(path))
    tuning.forget()
    yield path
    tuning.forget()


def test_tuning_again_keeps_every_entry(tuning_path):
    before = json.loads(tuning_path.read_text())["entries"]
    tuning_file.add(tuning_path, {("another card", "3.9.0", "copy rows items=4>4 aligned=16>16"): Tuned(Setting(4, 1))})
    after = json.loads(tuning_path.read_text())["entries"]
    kept = [entry for entry in after if entry["card"] != "another card"]
    assert kept == [entry | {"order": 0, "lost_to_torch": False} for entry in before]


@pytest.mark.parametrize(
    "name",
    [
        "transpose_float32",
        "mirror_some",
        "kornia_hflip_u8_1333",
        *(
            pytest.param(name, marks=pytest.mark.exhaustive)
            for name in ("reverse_last_uint8", "normalise_bgr_hwc_to_rgb_chw", "mirror_in_place", "equal_float32")
        ),
    ],
)
def test_a_tuned_setting_still_reaches_its_kernel(tuning_path, name, monkeypatch):
    driver = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0)
    monkeypatch.setattr(internals, "active_driver", lambda: driver)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "NVIDIA H100 80GB HBM3")
    function, arguments, options = select(name)[0].case().dry_call()
    (launch,) = tt.explain(function, *arguments, **options).launches
    assert launch.compiled.metadata.num_warps == 8


def broken_calls(old, new):
    """The parameters that would break a call written for `old`: lost, changed or moved, or new and required."""
    by_position = [each for each in old if "POSITIONAL" in each.split()[1]]
    lost = [each for each in old if each not in new]
    moved = [each for place, each in enumerate(by_position) if each in new and new.index(each) != place]
    return lost + moved + [each for each in new if each not in old and len(each.split()) < 3 and " VAR_" not in each]


def test_what_counts_as_a_broken_call():
    x, dims, out = "x POSITIONAL_OR_KEYWORD", "dims POSITIONAL_OR_KEYWORD 0", "out KEYWORD_ONLY None"
    assert broken_calls([x, out], [x, dims, "lengths KEYWORD_ONLY None", out]) == []
    assert broken_calls([x, dims], [dims, x]) == [x, dims]
    assert broken_calls([x, out], [x, "size KEYWORD_ONLY"]) == [out, "size KEYWORD_ONLY"]


def test_public_names_and_signatures():
    old, new = stored("interface.json")["names"], samples.interface()["names"]
    assert old.keys() - new.keys() == set()
    broken = {name: broken_calls(parameters, new[name]) for name, parameters in old.items() if parameters}
    assert {name: parameters for name, parameters in broken.items() if parameters} == {}


def test_flags():
    new = samples.interface()["flags"]
    for flag, facts in stored("interface.json")["flags"].items():
        assert set(facts["choices"]) <= set(new[flag]["choices"] or facts["choices"]), flag
        assert new[flag] | {"choices": []} == facts | {"choices": []}, flag
