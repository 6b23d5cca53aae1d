"""Each script is run by `python`, `tritensor run` and `tritensor record`, and must leave the same."""

import py_compile
import re
import shutil
import zipapp

import pytest

from tests.accelerate.processes import PYTHON, RECORD, RUN, python
from tests.marks import matrix

SURROUNDINGS = """
import os, signal, sys, beside
print(sys.argv, sys.orig_argv, sys.path, sys.flags, sys.warnoptions, sorted(os.environ.items()), beside.NAME, input())
print({name: type(value).__name__ for name, value in sorted(globals().items())}, __name__, __file__, __package__)
print([(each.encoding, each.errors, each.line_buffering, each.write_through) for each in (sys.stdout, sys.stderr)])
print([signal.getsignal(number) for number in sorted(signal.valid_signals())], os.listdir("/dev/fd"))
print({"torch", "numpy", "click", "tritensor"} & set(sys.modules), sys.modules["__main__"].__dict__ is globals())
"""
LATE_WORK = """
import atexit, pickle, threading
log = open("log", "w")
class State: pass
def save(name):
    with open(name, "wb") as file:
        pickle.dump(State(), file)
    log.write(name)
threading.Thread(target=lambda: (threading.main_thread().join(), save("from a thread"))).start()
atexit.register(save, "from a hook")
log.write("never closed")
"""
WORKERS = """
import multiprocessing, os, sys
class Job:
    def __call__(self, number):
        return __name__, sys.argv[1:], number
if __name__ == "__main__":
    for method in ("spawn", "fork", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.map(Job(), [1, 2]), flush=True)
    if child := os.fork():
        print(os.waitpid(child, 0)[1])
    else:
        sys.exit(3)
"""
CHAINED_HANDLER = """
import signal
def save(number, frame):
    print("saved")
    if callable(before):
        before(number, frame)
before = signal.signal(signal.SIGTERM, save)
signal.raise_signal(signal.SIGTERM)
print("went on", flush=True)
signal.signal(signal.SIGTERM, before)
signal.raise_signal(signal.SIGTERM)
print("not reached")
"""
WITH_TORCH = """
import os
os.environ["OMP_NUM_THREADS"] = "1"
import torch
print(torch.get_num_threads())
def later():
    print(torch.arange(6).view(2, 3).T.contiguous().tolist())
import atexit, threading
atexit.register(later)
threading.Thread(target=lambda: (threading.main_thread().join(), later())).start()
print([batch.flip(0).tolist() for batch in torch.utils.data.DataLoader(range(4), 2, num_workers=1)])
"""
UNCLOSED = "log = open('log', 'w')\ndef note(): log.write('kept')\nnote()\n"
SCRIPTS = {
    "surroundings and late work": SURROUNDINGS + LATE_WORK,
    "workers": WORKERS,
    "chained handler": CHAINED_HANDLER,
    "torch": WITH_TORCH + LATE_WORK,
    "error": UNCLOSED + "def fail(): raise EOFError('short file')\ntry: {}[1]\nexcept KeyError: fail()",
    "own excepthook": "import sys\nsys.excepthook = lambda *error: print(error[2].tb_lineno)\n1 / 0",
    "syntax error": "def (",
    "interrupt": UNCLOSED + "import signal\nsignal.raise_signal(signal.SIGINT)",
    "closed streams": UNCLOSED
    + "import sys\nprint('out')\nsys.stdout.close()\nsys.stderr = open('errors', 'w')\nsys.exit('why')",
}
# What each command adds, after all that the script wrote.
ADDITIONS = r"(?s)(tritensor took|Saw no move|made at, and).*"


def assert_alike(folder, prepare, words, flags=()):
    outcomes = []
    for way in (PYTHON, RUN, RECORD):
        shutil.rmtree(folder)
        (folder / "job").mkdir(parents=True)
        (folder / "job/beside.py").write_text("NAME = 'beside'")
        prepare(folder / "job")
        result = python(folder, *flags, *way, *words, "--device", "x", "-m", "--help", given="typed\n")
        files = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
        streams = [re.sub(ADDITIONS, "", text) for text in (result.stdout, result.stderr)]
        outcomes.append((result.returncode, *streams, files))
    assert outcomes[1] == outcomes[0]
    assert outcomes[2] == outcomes[0]
    return outcomes[0]


@pytest.mark.parametrize("name", matrix(SCRIPTS, quick=["surroundings and late work"]))
def test_a_script_leaves_what_it_does_under_python(tmp_path, name):
    status, _, errors, files = assert_alike(
        tmp_path, lambda job: (job / "train.py").write_text(SCRIPTS[name]), ["job/train.py"]
    )
    if LATE_WORK in SCRIPTS[name]:
        assert (status, errors, files["log"]) == (0, "", b"never closedfrom a threadfrom a hook")


@pytest.mark.exhaustive
def test_a_module_beside_the_script_may_have_the_name_of_one_that_tritensor_imports(tmp_path):
    def prepare(job):
        for name in ("click", "rich", "pydantic"):
            (job / f"{name}.py").write_text("print(__name__, 'beside')")
        (job / "train.py").write_text("import click, tritensor, rich\nprint(click.__file__, rich.__file__)")

    status, output, errors, _ = assert_alike(tmp_path, prepare, ["job/train.py"])
    assert (status, errors, output.count(" beside\n")) == (0, "", 2)


def in_every_form(job):
    (job / "__main__.py").write_text(SURROUNDINGS)
    (job / "train.py").write_text(SURROUNDINGS.replace(", beside\n", "\nfrom . import beside\n") + LATE_WORK)
    zipapp.create_archive(job, job.parent.parent / "job.pyz")
    shutil.move(job.parent.parent / "job.pyz", job)
    py_compile.compile(job / "__main__.py", job / "compiled.pyc")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-u", "-Wignore"], ["-m", "job.train"]),
        ([], ["job"]),
        (["-P"], ["job/job.pyz"]),
        (["-O", "-X", "utf8"], ["./job/compiled.pyc"]),
    ],
)
@pytest.mark.long
def test_each_way_to_name_a_script(tmp_path, flags, words):
    status, output, errors, _ = assert_alike(tmp_path, in_every_form, words, flags)
    assert (status, errors, "beside typed" in output) == (0, "", True)
