"""The code that only a GPU reaches, run end to end against pretend ones."""

import multiprocessing
import os
import pickle
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest
import torch
import triton

import tritensor as tt
from benchmarks import precompile
from tests import references
from tests.executors.null_gpu import NullGpus
from tests.helpers import assert_same_bits, plans_of, random_numbers
from tests.kernels.cases import CASES, case
from tritensor._arrays import devices
from tritensor._triton import gpu, internals, tuning, tuning_file
from tritensor._triton.tuned import Tuned
from tritensor.kernels.schedule import Setting
from tritensor.perf.workloads import select

gpus = None


def install(folder):
    global gpus
    gpus = NullGpus(folder)


@pytest.fixture(scope="module")
def in_own_process(tmp_path_factory):
    if not shutil.which("gcc") or torch.cuda.is_available():
        pytest.skip("needs gcc, and no real GPU")
    context, folder = multiprocessing.get_context("spawn"), tmp_path_factory.mktemp("libcuda")
    with ProcessPoolExecutor(1, context, install, (folder,)) as pool:
        yield lambda scenario: pool.submit(scenario).result()


def every_pattern():
    for name in CASES:
        source, expected = case(name)
        whole = tt.wrap(source)
        storage = whole.as_strided(
            1 + sum((size - 1) * abs(step) for size, step in zip(whole.shape, whole.stride(), strict=True)), 1, 0
        )
        x = storage.to("cuda").as_strided(whole.shape, whole.stride(), whole.storage_offset())
        gpus.launches.clear()
        result = tt.copy(x, dtype=expected.dtype, memory_format="contiguous")
        assert (result.device, len(gpus.launches)) == ("cuda:0", 1)
        assert_same_bits(result.to("cpu"), expected)
        assert tt.equal(x, x.contiguous())


def torch_tensors():
    x, z = torch.arange(601.0)[1:].view(2, 3, 10, 10), torch.tensor([1 + 2j, 3 - 4j]).conj()
    last = torch.channels_last
    with gpus.host_as_gpu():
        pairs = [
            (tt.flip(x.mT, (0, 3)), x.mT.flip(0, 3)),
            (tt.copy(x, dtype="float16", memory_format=last), x.to(torch.half, memory_format=last)),
            (tt.contiguous(x.mT), x.mT.contiguous()),
            (tt.flip(z, 0), z.resolve_conj().flip(0)),
            (tt.flip(z.imag, 0), torch.tensor([4.0, -2.0])),
        ]
        assert tt.contiguous(x) is x
        assert tt.flip(x[:0], 1).shape == (0, 3, 10, 10)
        x.untyped_storage().resize_(2400)
        with pytest.raises(ValueError, match="needs 2404 bytes"):
            tt.flip(x, 0)
    for found, expected in pairs:
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)


def fused_calls_are_one_launch():
    values, chosen = random_numbers((3, 8, 16, 3), "uint8").transpose(0, 3, 1, 2), np.array([True, False, True])
    scale = np.array([0.5, 1, 2], np.float32)[:, None, None]
    x, *options = (tt.wrap(array).to("cuda:1") for array in (values, scale, chosen))
    for bias in (0.1, -1e300):
        gpus.launches.clear()
        y = tt.flip(x, (1, 3), dtype="float64", scale=options[0], bias=bias, samples=options[1])
        assert gpus.launches == [(1, 1, 101)]
        assert_same_bits(y.to("cpu"), references.fused(values, (1, 3), "float64", scale, bias, chosen))
    assert tt.copy(x, scale=options[0]).tolist() == (values * scale).tolist()
    assert tt.flip_(x, 2).tolist() == values[:, :, ::-1].tolist()


def rows_by_index_stay_on_their_gpu():
    values, index = np.arange(12, dtype=np.float32).reshape(4, 3), np.array([2, -1, 2, 0])
    for device in (0, 1):
        x, backwards = (tt.wrap(each).to(f"cuda:{device}") for each in (values, index[::-1].copy()))
        gpus.launches.clear()
        with patch.object(torch.Tensor, "cpu", None):
            taken, summed = tt.take_rows(x, backwards[::-1]), tt.sum_rows(x, backwards[::-1], 3, weights=x[:, 1])
        assert gpus.launches == [(device, device, 100 + device)] * 3
        assert taken.tolist() == [[6, 7, 8], [0, 0, 0], [6, 7, 8], [0, 1, 2]]
        assert summed.tolist() == [[90, 100, 110], [0, 0, 0], [42, 50, 58]]


def a_state_is_read_back_once_for_each_device():
    state = {f"w{k}": random_numbers((k, 7), "bfloat16", k) for k in range(12)}
    ours, theirs = ({name: tt.wrap(x).to(f"cuda:{len(x) % 2}") for name, x in state.items()} for _ in range(2))
    theirs["w9"][4, 2] = 200
    reads = []
    with patch.object(torch.Tensor, "cpu", lambda x: reads.append(x) or x):
        report, digest = tt.compare_state(ours, theirs, atol=0.5), tt.fingerprint(ours)
    assert (report.differences, report.comparisons["w9"].first_index) == ({"w9": "values"}, (4, 2))
    assert (digest, len(reads)) == (tt.fingerprint(state), 4)


def a_checkpoint_crosses_in_small_pieces():
    saved = random_numbers((3, 300, 150), "float64")[::-1].mT
    live, sizes, allocate = tt.wrap(saved).to("cuda", memory_format="contiguous"), [], devices.gpu_bytes
    live[2, 149, 298] = live[1, 0, 7] = 500
    with patch.object(devices, "gpu_bytes", lambda count, device: sizes.append(count) or allocate(count, device)):
        found = tt.compare_state({"w": saved}, {"w": live}).comparisons["w"]
    references.assert_comparison(found, references.comparison(saved, live.to("cpu").numpy()))
    assert max(sizes) <= 2**19


def own_device_and_stream():
    values = np.arange(6, dtype=np.float32)
    for index in (0, 1, 0):
        x = tt.wrap(values).to(f"cuda:{index}")
        gpus.launches.clear()
        assert x.flip(0).tolist() == [5, 4, 3, 2, 1, 0]
        assert (gpus.launches, gpus.current) == ([(index, index, 100 + index)], 0)


def ranks_gather_on_their_own_gpu():
    used = []

    def gather(everyone, ours, group):
        used.append(gpus.current)
        everyone[:] = [ours]

    on = {index: {"step": 3, "w": tt.wrap(np.arange(4)).to(f"cuda:{index}")} for index in (0, 1)}
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    with patch.object(torch.distributed, "all_gather_object", gather):
        assert tt.distributed.diverged(on[1]) == tt.distributed.diverged({"step": 3}) == []
        # A checkpoint that rank 0 saved loads onto its GPU, whichever one the script has set.
        with torch.cuda.device(1):
            tt.distributed.diverged(on[0])
    torch.distributed.destroy_process_group()
    assert (used, gpus.current) == ([1, 0, 1], 0)


def equal_and_its_flag():
    a, flag = tt.wrap(np.arange(5000)).to("cuda"), tt.empty((), dtype="bool", device="cuda")
    b = a.clone()
    assert tt.equal(a, b) is True
    assert tt.equal(a, b, out=flag).item() is True
    b[-1] = 0
    assert tt.equal(a, b) is False
    assert tt.equal(a, b, out=flag).item() is False
    assert tt.equal(a, a, out=flag).item() is True


def crossing_devices():
    values = np.arange(24, dtype=np.int16).reshape(4, 6)
    x = tt.wrap(values)[::-1, ::2].to("cuda:1", "float32")
    y = tt.empty((2, 3, 4), dtype="int64", device="cuda:0").mT
    y[...] = x
    assert y.tolist() == [values[::-1, ::2].tolist()] * 2
    twin = pickle.loads(pickle.dumps(x.mT))
    assert (twin.device, twin.stride(), twin.tolist()) == ("cuda:1", (1, 3), x.mT.tolist())
    z = torch.tensor([1 + 2j])
    assert tt.empty(1, dtype=z.dtype, device="cuda").copy_(z.conj()).item() == 1 - 2j
    for mixed in (lambda: tt.equal(x, y), lambda: tt.copy(values[:, :3], out=x), x.numpy):
        with pytest.raises(ValueError, match="cuda:1"):
            mixed()


def growing():
    x = tt.wrap(np.arange(3)).to("cuda")
    gpus.launches.clear()
    assert x.resize_(1000)[:3].tolist() == [0, 1, 2]
    assert len(gpus.launches) == 1


def resized_through_a_torch_view():
    x = tt.wrap(np.arange(4)).to("cuda")
    view = x.torch().resize_(10**6)
    assert (x.data_ptr(), x.flip(0).tolist()) == (view.data_ptr(), [3, 2, 1, 0])
    view.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="now holds 0"):
        x.copy_(1)


def wide_offsets():
    x = tt.empty(2**31 + 1, dtype="uint8", device="cuda")[:: 2**30].copy_(np.array([1, 2, 3]))
    assert x.flip(0).tolist() == [3, 2, 1]


def tuned_settings():
    x = tt.empty((1024, 520), device="cuda")
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, TRITENSOR_TUNING_FILE=f"{folder}/tuning.json"):
        key = tuning.key_of(tuning.pattern_of(plans_of(tt.flip, x, 1)[0]), 0)
        tuning_file.add(tuning.tuning_path(), {key: Tuned(Setting(8, 0))})
        gpu.forget_launches()
        assert_same_bits(x.flip(1).to("cpu"), x.to("cpu").flipped(1))
        assert 8 in [kernel.variant.warps for kernel in gpus.loaded]
        with patch.object(torch.cuda, "is_available", lambda: True):
            assert tt.explain(tt.flip, x, 1).launches[0].compiled.metadata.num_warps == 8
    gpu.forget_launches()


def precompiling_loads_every_setting():
    loaded = len(gpus.loaded)
    with patch.object(precompile, "has_gpu", lambda: True):
        assert precompile.compile_case(select("reverse_first")[0].case(), every_setting=True) == 7
    assert sorted(kernel.variant.warps for kernel in gpus.loaded[loaded:]) == [4, 4, 4, 8, 8]


def a_reduction_is_one_wave_of_its_own_card():
    x = tt.wrap(np.zeros(2**16, np.int32)).to("cuda:1")
    assert tt.equal(x, x.clone())
    # Each of its 3 multiprocessors has registers for 5 programs, at 96 a thread.
    assert gpus.programs == 15


def other_tritons_and_the_off_switch_get_the_public_launcher():
    """The fast one calls C by itself, so Triton's Python launcher is not called."""
    x, in_python = tt.wrap(np.arange(64)).to("cuda"), gpus.launcher_cls.__call__
    ways = {
        "tested": (nullcontext(), 0),
        "newer": (patch.object(triton, "__version__", "3.77.0"), 1),
        "nightly": (patch.object(internals, "_installed_versions", lambda: (triton.__version__ + "+git1234",)), 1),
        "off": (patch.dict(os.environ, TRITENSOR_FAST_LAUNCH="0"), 1),
    }
    for name, (way, calls) in ways.items():
        gpu.forget_launches()
        with way:
            x.flip(0)
            gpus.launches.clear()
            with patch.object(gpus.launcher_cls, "__call__", autospec=True, side_effect=in_python) as spy:
                result = x.flip(0)
        if name != "tested" or internals._is_tested_release():
            assert spy.call_count == calls, name
        assert (gpus.launches, result.tolist()) == ([(0, 0, 100)], list(range(63, -1, -1)))
    gpu.forget_launches()


def profiler_hooks():
    x, names = tt.wrap(np.arange(64)).to("cuda"), []

    def hook(launch):
        names.append(launch.get()["name"])

    triton.knobs.runtime.launch_enter_hook.add(hook)
    result = x.flip(0)
    triton.knobs.runtime.launch_enter_hook.remove(hook)
    assert (names, result.tolist()) == (["tritensor_copy_rows"], list(range(63, -1, -1)))


@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param(every_pattern, marks=pytest.mark.exhaustive),
        torch_tensors,
        fused_calls_are_one_launch,
        rows_by_index_stay_on_their_gpu,
        a_state_is_read_back_once_for_each_device,
        a_checkpoint_crosses_in_small_pieces,
        tuned_settings,
        pytest.param(precompiling_loads_every_setting, marks=pytest.mark.exhaustive),
        a_reduction_is_one_wave_of_its_own_card,
        other_tritons_and_the_off_switch_get_the_public_launcher,
        profiler_hooks,
        own_device_and_stream,
        ranks_gather_on_their_own_gpu,
        equal_and_its_flag,
        crossing_devices,
        growing,
        resized_through_a_torch_view,
        wide_offsets,
    ],
)
def test_scenario(in_own_process, scenario):
    in_own_process(scenario)
