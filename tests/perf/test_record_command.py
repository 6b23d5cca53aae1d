"""`tritensor record`. That a script behaves as under `python` is tested in tests/accelerate/test_scripts.py."""

import os
import signal

import pytest

from tests.accelerate.processes import RECORD, python
from tests.commands import TORCHRUN, output_of
from tests.marks import matrix
from tests.perf.test_sweep import command
from tritensor.perf.workloads import select

SCRIPT = "import atexit, os, shutil, signal, sys, numpy, tritensor\ntritensor.flip(numpy.zeros(2**20), 0)\n"
# How a script ends, its status, and what the record then says.
ENDINGS = {
    "well": ("assert sys.argv[1:] == ['-o', '--help']", 0, "There is nothing to gain."),
    "status": ("os.chdir('..'); sys.stdout = None; sys.exit(7)", 7, "partial. The script ended with status 7."),
    "import": ("import no_such_package", 1, "partial. The script ended with ModuleNotFoundError."),
    "interrupt": ("signal.raise_signal(signal.SIGINT)", -signal.SIGINT, "ended with KeyboardInterrupt."),
    "terminate": (
        "signal.raise_signal(signal.SIGTERM)",
        -signal.SIGTERM,
        "partial. The script was stopped by SIGTERM.",
    ),
    "exit hook": ("atexit.register(tritensor.flip, numpy.zeros(2**20), 0)", 0, "2 moves"),
}


@pytest.mark.parametrize("name", matrix(ENDINGS, quick=["import"]))
def test_a_script_leaves_its_record_however_it_ends(tmp_path, name):
    ending, status, words = ENDINGS[name]
    (tmp_path / "train.py").write_text(SCRIPT + ending)
    result = python(tmp_path, *RECORD, "-o", "mine.json", "train.py", "-o", "--help")
    assert (result.returncode, words in result.stdout) == (status, True), result.stdout + result.stderr
    assert ("nothing to gain" in result.stdout) == (status == 0)
    assert [workload.called_from[0] for workload in select(tmp_path / "mine.json")] == ["train.py:2"]


@pytest.mark.exhaustive
def test_a_record_that_cannot_be_written_is_a_failure(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT + "shutil.rmtree('out')")
    result = python(tmp_path, *RECORD, "-o", "out/mine.json", "train.py")
    assert (result.returncode, result.stderr.count("could not write"), "train.py:2" in result.stdout) == (1, 1, True)


def test_a_bad_output_is_refused_before_the_script_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("open('ran', 'w').close()")
    for output in ("train.py", "train.py/mine.json"):
        assert command("record", "-o", output, "train.py").exit_code == 1
    assert os.listdir(tmp_path) == ["train.py"]


@pytest.mark.exhaustive
def test_each_rank_has_its_own_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("import os, torch\ntorch.zeros(2**20 + int(os.environ['RANK'])).flip(0)")
    output_of(*TORCHRUN, "-m", "tritensor", "record", "-o", "mine.json", "train.py")
    assert [select(tmp_path / name)[0].shape for name in ("mine.json", "mine.rank1.json")] == [[2**20], [2**20 + 1]]
