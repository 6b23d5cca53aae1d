"""`tritensor run`."""

import sys

import pytest
from click.testing import CliRunner

from tritensor.perf.cli import main

SCRIPT = """
import sys, torch
print(__name__, sys.argv[1:], torch.arange(6).flip(0).tolist(), beside.NAME)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "job/beside.py").write_text("NAME = 'beside'")

    def run(text, *arguments):
        (tmp_path / "job/train.py").write_text(text)
        return CliRunner().invoke(main, ["run", "--device=cpu", "--min-bytes=0", *arguments], catch_exceptions=False)

    yield run
    for name in ("beside", "job", "job.beside"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("text", "name"), [("import beside", ["job/train.py"]), ("from . import beside", ["-m", "job.train"])]
)
def test_all_after_its_name_is_the_scripts(run, text, name):
    result = run(text + SCRIPT, *name, "--device", "x", "-m", "--help")
    assert result.stdout == "__main__ ['--device', 'x', '-m', '--help'] [5, 4, 3, 2, 1, 0] beside\n"
    assert (result.exit_code, result.stderr) == (0, "tritensor took 1 of torch's calls: 1 flip.\n")


@pytest.mark.parametrize(
    ("text", "status", "message"),
    [
        ("raise SystemExit(7)", 7, "took none"),
        ("raise EOFError('short file')", 1, 'train.py", line 1, in <module>'),
        ("raise KeyboardInterrupt", 130, "KeyboardInterrupt"),
        ("def (", 1, "SyntaxError"),
    ],
)
def test_the_exit_status_is_the_scripts(run, text, status, message):
    result = run(text, "job/train.py")
    assert (result.exit_code, message in result.stderr, "runpy" in result.stderr) == (status, True, False)


@pytest.mark.parametrize("arguments", [["nothing.py"], ["-m", "nothing.train"], ["--device=tpu", "job/train.py"]])
def test_mistakes_are_named(run, arguments):
    result = run("", *arguments)
    assert result.exit_code != 0
    assert "nothing" in result.stderr or "'tpu'" in result.stderr
