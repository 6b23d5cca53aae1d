import sys

from benchmarks import gpu_run
from benchmarks.gpu_run import Step
from tritensor.perf.cli import main


def python(code):
    return [sys.executable, "-c", code]


def test_every_step_is_tried_and_logged(tmp_path):
    slow = "import time\ntry: time.sleep(600)\nfinally: print('kept')"
    todo = [
        Step("fails", 200, python("raise SystemExit(1)")),
        Step("hangs", 1, python(slow)),
        Step("absent", 1, ["no-such-sanitizer"]),
        Step("passes", 100, python("print('done')")),
    ]
    outcomes = gpu_run.run_steps(todo, tmp_path, 300)
    assert list(outcomes.values()) == ["failed", "out of time", "skipped (no no-such-sanitizer)", "passed"]
    assert "kept" in (tmp_path / "hangs.log").read_text()
    assert len((tmp_path / "summary.txt").read_text().splitlines()) == 4


def test_the_real_commands_parse_and_fit_nine_minutes(tmp_path):
    todo = gpu_run.steps(tmp_path, rehearse=False)
    ours = [step.command[3:] for step in todo if "tritensor.perf" in step.command]
    parsed = [main.commands[name].make_context(name, arguments).params["workloads"][0] for name, *arguments in ours]
    assert parsed == ["basic"] * 4
    assert gpu_run.SECONDS + gpu_run.GRACE_SECONDS < 9 * 60
