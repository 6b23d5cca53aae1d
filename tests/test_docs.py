import json
import re
from pathlib import Path

import numpy as np
import pytest

import tritensor as tt
from tritensor._executors.triton_path import tuning_file
from tritensor.perf.workloads import select

ROOT = Path(__file__).parent.parent


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/reference.md"])
def test_the_examples_run(page):
    examples = blocks(page, "python")
    assert examples
    for example in examples:
        exec(example, {"np": np, "tt": tt})


def test_the_example_files_open(tmp_path):
    (tmp_path / "tuning.json").write_text(blocks("docs/tuning.md", "json")[0])
    assert list(tuning_file.read(tmp_path / "tuning.json").values()) == [(8, -1)]
    assert select(json.loads(blocks("docs/performance.md", "json")[0]))[0].case().shape == (64, 3, 224, 224)
