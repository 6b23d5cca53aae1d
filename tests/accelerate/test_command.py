"""`tritensor run`. That a script behaves as under `python` is tested in test_scripts.py."""

import pytest
from click.testing import CliRunner

from tritensor.perf.cli import main


@pytest.mark.parametrize("arguments", [["nothing.py"], ["-m", "nothing.train"], ["--device=tpu", __file__]])
def test_mistakes_are_named(arguments):
    result = CliRunner().invoke(main, ["run", *arguments])
    assert result.exit_code != 0
    assert "nothing" in result.stderr or "'tpu'" in result.stderr


def test_a_program_that_calls_the_command_outlives_the_script(tmp_path):
    (tmp_path / "train.py").write_text("import os; os._exit(7)")
    assert CliRunner().invoke(main, ["run", str(tmp_path / "train.py")]).exit_code == 7
