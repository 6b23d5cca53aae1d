import json
import os
import re
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from benchmarks import gpu_run, variants, wheels
from benchmarks.gpu_report import Report
from benchmarks.gpu_run import Step
from tests.commands import ROOT, output_of
from tritensor import perf
from tritensor.perf import results
from tritensor.perf.cli import main


def python(code):
    return [sys.executable, "-c", code]


def archived(out):
    with zipfile.ZipFile(out / "details.zip") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_every_step_is_tried_and_two_files_are_left(tmp_path):
    report = Report(tmp_path, tmp_path / "out")
    records = perf.sweep("cube_100_dim0", device="cpu", sizes=4096, peers="copy")
    (tmp_path / "hangs.json").write_text(results.as_json({"device": "cpu", "machine": "Card"}, records))
    todo = [
        Step("fails", 200, python("raise SystemExit('[why] it failed')")),
        Step("hangs", 1, python("import time\ntry: time.sleep(600)\nfinally: print('kept')")),
        Step("absent", 1, ["no-such-sanitizer"], "sanitizer"),
        Step("floods", 100, python("print('line\\n' * 10**6, 'last')")),
    ]
    outcomes = gpu_run.run_steps(todo, tmp_path, 200, report.write)

    assert [each.split(" after")[0] for each in outcomes.values()] == [
        "failed",
        "out of time",
        "skipped: no sanitizer",
        "passed",
    ]
    assert sorted(os.listdir(report.out)) == ["details.zip", "summary.txt"]
    assert all(text in report.summary.read_text() for text in ("[why] it failed", "machine Card", "cube_100_dim0"))
    files = archived(report.out)
    assert b"kept" in files["hangs.log"]
    assert (len(files["floods.log"]), files["floods.log"][-5:]) == (2**20, b"last\n")


def test_a_run_that_is_killed_leaves_valid_files(tmp_path):
    # The step ends when its parent does.
    step = "import os, time\nparent = os.getppid()\nprint('so far')\nwhile os.getppid() == parent: time.sleep(0.05)"
    program = f"""
import sys
from pathlib import Path
from benchmarks import gpu_report, gpu_run
gpu_run.REPORT_EVERY_SECONDS, work = 0.05, Path({str(tmp_path)!r})
steps = [gpu_run.Step(name, 1, [sys.executable, "-c", {step!r}]) for name in ("long", "later")]
gpu_run.run_steps(steps, work, 600, gpu_report.Report(work, work / "out").write)
"""
    with subprocess.Popen(python(program), cwd=ROOT) as run:
        while not ((tmp_path / "out/details.zip").exists() and archived(tmp_path / "out")["long.log"]):
            assert run.poll() is None
            time.sleep(0.05)
        run.send_signal(signal.SIGKILL)
    assert (tmp_path / "out/summary.txt").read_text().startswith("long: unfinished\nlater: not started\n")
    assert archived(tmp_path / "out") == {"long.log": b"so far\n"}


def test_the_real_commands_parse_and_the_main_sweep_comes_first():
    todo = gpu_run.steps(Path("work"))
    commands = {step.name: step.command[3:] for step in todo if step.command[2] == "tritensor"}
    parsed = {name: main.commands[verb].make_context(verb, rest).params for name, (verb, *rest) in commands.items()}
    assert [step.name for step in todo[:2]] == ["compile", "first"]
    assert (parsed["first"]["workloads"], parsed["first"]["peers"]) == (("basic", "real"), ("copy", "torch"))
    assert gpu_run.SECONDS + gpu_run.GRACE_SECONDS < 10 * 60
    assert sum(step.share for step in todo) == gpu_run.SECONDS
    assert (parsed["routing"]["workloads"], parsed["routing"]["peers"]) == (("routing",), ("copy", "torch", "compile"))


def test_the_tests_that_the_run_names_exist():
    files = list((ROOT / "tests").rglob("test_*.py"))
    text = "".join(file.read_text(encoding="utf-8") for file in files)
    names = {file.name for file in files} | set(re.findall(r"^def (test_\w+)", text, re.MULTILINE))
    assert {*gpu_run.KERNEL_TESTS, *gpu_run.HARDWARE_TESTS} - names == set()


def test_a_step_pays_only_for_variants_that_no_earlier_one_compiled():
    steps = {step.name: step for step in gpu_run.steps(Path("work"))}
    names = [str(number) for number in range(2477)]
    used = {"compile": names[:29], "first": names[:31], "tests": names}
    counts = variants.counts_of((steps[name], set(each)) for name, each in used.items())
    assert [(count.new, count.seconds(1.0), count.fits(1.0)) for count in counts] == [
        (29, 3, True),
        (2, 2, True),
        (2446, 175, False),
    ]


def test_a_pattern_or_task_that_the_tests_miss_is_named():
    used = {"tests": {"tritensor_copy_rows 1"}, "tuned": {"tritensor_equal_rows 2", "tritensor_copy_rows_tiles 3"}}
    assert variants.untested(used) == {"equal", "tiles"}


def test_ci_runs_the_readmes_test_command():
    commands = re.search(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    bench, test = (line.partition("#")[0].strip() for line in commands.splitlines())
    assert (bench, test in (ROOT / ".ci/run").read_text().splitlines()) == ("make bench", True)


def test_with_nothing_installed_it_says_what_to_do(tmp_path):
    """`-S` hides every installed package, so the run must get this far on the standard library."""
    for name in ("numpy", "torch", "triton"):
        (tmp_path / f"{name}.py").touch()
    with zipfile.ZipFile(tmp_path / "ml_dtypes-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("ml_dtypes/__init__.py", "")
    program = "from benchmarks import gpu_run; gpu_run.wheels.FOLDER = gpu_run.Path(%r); gpu_run.main()"
    command = [sys.executable, "-S", "-c", program % str(tmp_path), tmp_path / "out"]
    result = subprocess.run(command, cwd=ROOT, env={"PYTHONPATH": tmp_path}, capture_output=True, text=True)
    assert "'click'. On a machine with a network, run `python -m benchmarks.wheels" in result.stderr
    assert (result.returncode, (tmp_path / "out").exists()) == (1, False)


def test_the_wheels_cover_what_such_a_machine_lacks():
    names = {requirement.split(">")[0] for requirement in wheels.requirements()}
    assert names >= {"pydantic", "platformdirs", "expecttest", "pytest"}
    assert not names & {"torch", "triton", "torchvision", "timm"}


@pytest.mark.exhaustive
def test_a_rehearsal_of_the_first_steps(tmp_path):
    output_of(sys.executable, "-m", "benchmarks.gpu_run", tmp_path, "--rehearse", "--only", "compile", "first")
    records = json.loads(archived(tmp_path)["first.json"])["records"]
    assert {record["group"] for record in records} == {"basic", "real"}
    assert all(record["vs_copy"] > 0 and record["vs_torch"] > 0 for record in records)
