"""Status 0 means it: no stored value and no file is passed over without a word."""

import io
import json
import shutil
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.diff.diffing import WRITERS, diff, differences, leaves, refusal, save_distributed, save_shards, weights

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def save_arrays(state, folder):
    folder.mkdir()
    for name, leaf in state.items():
        np.save(folder / f"{name}.npy", leaf.numpy())


def save_twice(save):
    def write(state, path):
        with path.open("wb") as file:
            for name, leaf in state.items():
                save(file, name, leaf)

    return write


def save_with_subfolders(state, folder):
    for depth, (name, leaf) in enumerate(state.items()):
        folder.joinpath(*["sub"] * depth).mkdir()
        save_file({name: leaf}, folder.joinpath(*["sub"] * depth, "model.safetensors"))


def save_as_attributes(state, path):
    first, second, third = (leaf.clone() for leaf in state.values())
    first.scale, holder = second, OrderedDict(w=first)
    holder.extra = third
    torch.save({"model": holder}, path)


def save_with_a_second_copy(state, folder):
    save_shards(state, folder)
    save_file(state, folder / "model-0.safetensors")


EVERY_WAY = {kind: write for kind, write in WRITERS.items() if kind != "compressed npz"} | {
    "arrays": save_arrays,
    "subfolders": save_with_subfolders,
    "attributes": save_as_attributes,
    "a second copy": save_with_a_second_copy,
    "a file for each piece": lambda state, path: save_distributed(state, path, single_file_per_rank=False),
    "npy twice": save_twice(lambda file, name, leaf: np.save(file, leaf.numpy())),
    "npz twice": save_twice(lambda file, name, leaf: np.savez(file, leaf.numpy())),
    "torch twice": save_twice(lambda file, name, leaf: torch.save(leaf, file)),
    "old torch twice": save_twice(lambda file, name, leaf: WRITERS["old torch"](leaf, file)),
}


@pytest.mark.parametrize("kind", EVERY_WAY)
def test_any_stored_value_that_changes_is_noticed(kind):
    """Each value is sought in the bytes on disk and changed there, so this knows nothing of the formats."""
    values = np.random.default_rng(0).integers(2**62, size=(3, 2))
    EVERY_WAY[kind](dict(zip("abc", map(torch.tensor, values), strict=True)), Path("original"))
    (shutil.copytree if Path("original").is_dir() else shutil.copy)("original", "copy")
    assert diff("copy", "original").exit_code == (2 if "twice" in kind else 0)
    met = set()
    for file in filter(Path.is_file, [Path("copy"), *Path("copy").rglob("*")]):
        whole = file.read_bytes()
        for value in (value for value in values.flat if value.tobytes() in whole):
            met.add(value)
            file.write_bytes(whole.replace(value.tobytes(), (value ^ 1).tobytes()))
            assert diff("copy", "original").exit_code != 0
            assert diff("original", "copy").exit_code != 0
        file.write_bytes(whole)
    assert met == set(values.flat)


@pytest.mark.parametrize("kind", WRITERS)
def test_bytes_added_to_any_file_are_refused(kind):
    WRITERS[kind](weights(), Path("saved"))
    for file in filter(Path.is_file, [Path("saved"), *Path("saved").rglob("*")]):
        whole = file.read_bytes()
        for changed in whole + b"\1", whole + whole, b"\1" + whole:
            file.write_bytes(changed)
            assert file.name in refusal("saved", "saved")
        file.write_bytes(whole)


@pytest.mark.parametrize(
    ("kind", "member"), [("torch", "saved/data/9"), ("torch", "saved/notes"), ("npz", "steps.npy")]
)
def test_a_member_that_nothing_reads_is_refused(kind, member):
    WRITERS[kind](weights(), Path("saved"))
    with zipfile.ZipFile("saved") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for name, extra in ("repacked", []), ("longer", [member]):
        with zipfile.ZipFile(name, "w") as archive, warnings.catch_warnings(action="ignore"):
            for each in *members, *extra:
                archive.writestr(each, members.get(each, b"1234"))
    assert [diff(name, "saved").exit_code for name in ("repacked", "longer")] == [0, 2]


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_two_arrays_in_one_member_are_refused(compression):
    with zipfile.ZipFile("saved", "w", compression) as archive, archive.open("x.npy", "w") as member:
        np.save(member, np.ones(2))
        np.save(member, np.ones(2))
    assert "belong to no leaf" in refusal("saved", "saved")


def test_archives_that_were_written_to_a_pipe():
    """Their sizes follow each member, in 64 bits."""

    class Pipe(io.BytesIO):
        def seek(self, *arguments):
            raise OSError

    for save in np.savez, np.savez_compressed:
        save(pipe := Pipe(), a=np.ones(3), b=np.ones(0))
        Path("saved").write_bytes(pipe.getvalue())
        assert diff("saved", "saved").exit_code == 0


@pytest.mark.parametrize("kind", ["torch", "old torch"])
def test_a_storage_that_no_leaf_views_is_refused(kind):
    whole = torch.arange(9.0)
    WRITERS[kind]({"w": whole[2:5]}, "view")
    save_file({"w": whole[2:5].clone()}, "clone")
    assert diff("view", "clone").exit_code == 0
    whole.scale = torch.ones(1)
    whole.scale.hidden = torch.ones(4)
    WRITERS[kind]({"w": whole}, "hidden")
    assert "16 bytes that belong to no leaf" in refusal("hidden", "hidden")


def test_attributes_are_leaves_but_for_the_notes_of_libraries():
    for name, scale in ("a", 1), ("b", 2):
        state = torch.nn.BatchNorm1d(1).state_dict()
        state["weight"]._scale = scale
        setattr(state["bias"], f"_is_{name}", True)
        state.step = scale
        torch.save(state if name == "a" else OrderedDict(state, __dict__={"step": 2}), name)
    assert differences("a", "b") == {"weight._scale": "values", "__dict__.step": "values"}


def make(tree):
    for name, value in tree.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(value, bytes):
            Path(name).write_bytes(value)
        else:
            (save_file if name.endswith("safetensors") else torch.save)({"w": torch.tensor(value)}, name)


def unread(*arguments):
    document, text = json.loads(diff("--json", *arguments).stdout), diff(*arguments).stdout
    names = {*document["actual"]["unread"], *document["expected"]["unread"]}
    assert all(name in text for name in names)
    return names


def test_subfolders_that_both_sides_have():
    make({"a/model.safetensors": 1, "a/2_Dense/model.safetensors": 2, "a/x/y/model.pt": 3, "a/late/model.pt": 4})
    make({"b/model.safetensors": 1, "b/2_Dense/pytorch_model.bin": 5, "b/x/y/model.pt": 3, "b/late/config.json": b"{}"})
    assert list(leaves("a", "b")) == ["w", "2_Dense/w", "x/y/w", "late/w"]
    assert differences("a", "b") == {"2_Dense/w": "values", "late/w": "unexpected"}
    assert diff("a", "b", "--ignore", "^(2_Dense|late)/").exit_code == 0
    assert diff("a/x", "b/x").exit_code == 0
    assert "though it has y/model.pt" in refusal("a/x", "b/model.safetensors")


def test_every_other_checkpoint_file_is_named():
    others = {
        "a/optimizer.pt": 1,
        "a/any name": 1,
        "a/.hidden.pt": 1,
        "a/tf_model.h5": b"?",
        "a/only/deep/model.safetensors": 1,
        "a/.old/model.safetensors": 1,
        "b/.old/model.safetensors": 2,
        "a/openvino/openvino_model.bin": b"raw numbers",
        "b/openvino/openvino_model.bin": b"raw numbers",
    }
    make(others | {"a/model.safetensors": 1, "b/model.safetensors": 1})
    make(
        {"a/config.json": b"{}", "a/.metadata": b"version: 1", "a/.git/lfs/objects/0": 1, "a/._model.safetensors": b"?"}
    )
    for side in "ab":
        Path(side, "loop").symlink_to(".")
        Path(side, "up").symlink_to("..")
    assert (diff("a", "b").exit_code, unread("a", "b")) == (0, set(others))
    assert unread("a", "b/model.safetensors") == {name for name in others if name[0] == "a"}


def test_files_that_share_names():
    for side, half in ("a", 1), ("b", 2):
        make({f"{side}/unet/model.safetensors": 1, f"{side}/unet/model.fp16.safetensors": half})
    assert differences("a", "b") == {"unet/model.fp16.safetensors/w": "values"}
    assert "name one of the files" in refusal("a/unet", "b/unet")


def test_an_index_whose_shards_are_in_a_subfolder():
    make({"a/parts/0.safetensors": 1, "a/model.index.json": b'{"weight_map": {"w": "parts/0.safetensors"}}'})
    assert (list(leaves("a", "a")), unread("a", "a")) == (["w"], set())
