import subprocess
import sys
import zipfile
from pathlib import Path
from shutil import copytree, ignore_patterns

ROOT = Path(__file__).parent.parent

USE = """
import pickle, sys
import numpy as np
import tritensor as tt
x = tt.flip(np.arange(6).reshape(2, 3), 1, dtype="bfloat16")
assert tt.equal(pickle.loads(pickle.dumps(tt.wrap(x)[:, ::-1])), np.arange(6).reshape(2, 3))
"""


def python(code, cwd=ROOT):
    return subprocess.run([sys.executable, "-c", code], cwd=cwd, capture_output=True, text=True)


def test_the_numpy_path_imports_neither_torch_nor_triton():
    result = python(USE + "print(sorted({'torch', 'triton', 'click', 'pydantic'} & set(sys.modules)))")
    assert result.stdout == "[]\n", result.stderr


def test_a_missing_dependency_is_named():
    result = python("import sys; sys.modules.update(torch=None, triton=None)" + USE + "tt.explain(tt.copy, x)")
    assert "pip install triton" in result.stderr.splitlines()[-1]


def test_the_interpreter_needs_no_torch():
    result = python("import sys; sys.modules.update(torch=None)" + USE + "with tt.interpret(): print(tt.flip(x, 1)[0])")
    assert result.stdout == "[0 1 2]\n", result.stderr


def test_the_wheel_holds_every_module_under_one_name(tmp_path):
    source = copytree(
        ROOT, tmp_path / "source", symlinks=True, ignore=ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    )
    result = python("from setuptools import build_meta; build_meta.build_wheel('..')", cwd=source)
    assert result.returncode == 0, result.stderr
    names = {name for name in zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist() if ".dist-info/" not in name}
    expected = {
        f"tritensor/{file.relative_to(source).as_posix().removeprefix('tritensor/')}"
        for folder in ("tritensor", "kernels", "perf")
        for file in (source / folder).rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    assert names == expected
