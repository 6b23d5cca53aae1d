"""Runs in the interpreter the tests that a GPU would run, and lists their kernel variants in FOLDER."""

import os
from hashlib import sha256
from pathlib import Path

import pytest

import tritensor as tt
from tests.kernels.watching import watching


def name_of(variant):
    """Its kernel's name and a digest, which are the same in every process."""
    return f"{variant.constants[0].name} {sha256(repr(variant).encode()).hexdigest()}"


class Rehearsal:
    def __init__(self, folder):
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if _stands_in_for_a_gpu_test(item)]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        with tt.interpret(), watching() as seen:
            try:
                return (yield)
            finally:
                # A file for each of pytest's workers.
                with open(self._folder / f"{os.getpid()}.variants", "a") as file:
                    file.writelines(f"{name_of(variant)}\n" for variant in set(seen.variants))


def _stands_in_for_a_gpu_test(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("path") == "interpreter" or parameters.get("device") == "cpu"
