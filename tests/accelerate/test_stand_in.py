"""`accelerate` through Triton's real launcher, against the stand-in driver."""

import os
import tempfile
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

import tritensor as tt
from tests.accelerate.outcomes import OtherLibrary, noise, taken_from
from tests.accelerate.test_results import TAKEN
from tests.accelerate.test_training import step
from tests.executors import test_null_gpu as null
from tests.executors.test_null_gpu import in_own_process
from tests.helpers import plans_of
from tests.marks import matrix
from tritensor._accelerate.calls import CALLS
from tritensor._accelerate.steps import StepComparison
from tritensor._triton import gpu, tuning, tuning_file
from tritensor._triton.tuned import Tuned

__all__ = ["in_own_process"]


def on_gpu(x, index):
    """Host memory that torch takes for a GPU's. Its own kernels then fail for want of a driver."""
    device, memory = torch.device("cuda", index), x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    facts = {"size": x.shape, "stride": x.stride(), "storage_offset": x.storage_offset(), "dtype": x.dtype}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(facts | {"device": device}, storage)


def is_taken(target, source, index):
    try:
        # The method would ask the driver for the device before it reached any kernel.
        torch.ops.aten.copy_(on_gpu(target, index), on_gpu(source, index))
    except RuntimeError as error:
        assert "driver" in str(error)  # noqa: PT017
        return False
    return True


def each_op():
    x = noise((4, 6, 5, 8))
    with null.gpus.host_as_gpu():
        for name in ("contiguous", "flip", "roll", "cat", "equal"):
            null.gpus.launches.clear()
            op, call = TAKEN[name]
            assert (taken_from(lambda call=call: call(x)), len(null.gpus.launches)) == ({op: 1}, 1)


def a_training_step():
    with null.gpus.host_as_gpu():
        null.gpus.launches.clear()
        assert sum(taken_from(lambda: step("cpu")).values()) == len(null.gpus.launches) > 5


def nothing_is_compiled_during_a_capture():
    x = noise((16, 48), "int16")

    def calls():
        return x[:, :32].flip(1), x[2:, :16].flip(1), x.double().T.contiguous(), x[:8].equal(x[8:])

    with null.gpus.host_as_gpu():
        taken_from(lambda: x[:, :32].flip(1))
        loaded = len(null.gpus.loaded)
        with patch.multiple(torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True):
            # Another size needs no other kernel.
            assert (taken_from(calls), len(null.gpus.loaded)) == ({"flip": 2}, loaded)
        assert taken_from(calls) == {"flip": 2, "copy_": 1, "equal": 1}


def only_the_chosen_gpu():
    source, target = torch.arange(24.0).view(4, 6).T, torch.zeros(6, 4)
    null.gpus.launches.clear()
    with tt.accelerate(device="cuda:1", min_bytes=0, race=False) as run:
        assert [is_taken(target, source, index) for index in (0, 1)] == [False, True]
    assert not is_taken(target, source, 1)
    assert (target.tolist(), run.taken, null.gpus.launches) == (source.tolist(), {"copy_": 1}, [(1, 1, 101)])


def a_pattern_that_lost_stays_with_torch_on_that_card():
    source, target = torch.rand(1024, 1024).T, torch.zeros(1024, 1024)
    pattern = tuning.pattern_of(plans_of(tt.contiguous, source)[0])
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, TRITENSOR_TUNING_FILE=f"{folder}/tuning.json"):
        tuning_file.add(tuning.tuning_path(), {tuning.key_of(pattern, 0): Tuned(lost_to_torch=True)})
        gpu.forget_launches()
        with tt.accelerate(min_bytes=0, race=False):
            assert [is_taken(target, source, index) for index in (0, 1)] == [False, True]
    gpu.forget_launches()
    assert target.equal(source)


class Card:
    """GPU 1, on which each side of a copy takes some time on the host, and then some on the stream."""

    def __init__(self, streams, torchs, ours):
        self.stream, self.sides, self._costs = streams[1], "", {"T": torchs, "O": ours}
        self._memory = torch.arange(24.0).view(4, 6).T, torch.zeros(6, 4)
        self._source, self._target = (on_gpu(x, 1) for x in self._memory)

    def spend(self, side):
        host, device = self._costs[side]
        self.sides += side
        self.stream.host_time += host
        self.stream.enqueue(device)

    def step(self, work_before=0.0):
        self.stream.enqueue(work_before)
        torch.ops.aten.copy_(self._target, self._source)


@contextmanager
def racing(torchs, ours):
    copy_ = CALLS["copy_"]
    with null.gpus.timed_streams() as streams, null.gpus._on(1):
        card = Card(streams, torchs, ours)
        torchs_kernel = OtherLibrary("copy_", "CUDA", lambda x, y: card.spend("T") or x)
        with patch.dict(CALLS, copy_=lambda *call: card.spend("O") or copy_(*call)), tt.accelerate(min_bytes=0) as run:
            yield card, run
        torchs_kernel.remove()
    assert streams[0].events == 0


def events_time_the_race():
    """Our kernel is the faster, and our launch the slower."""
    for work_before, keeper in (100.0, "O"), (0.0, "T"):
        with racing(torchs=(5, 10), ours=(20, 4)) as (card, run):
            for _ in range(30):
                card.step(work_before)
                card.stream.catch_up()
        assert card.sides[14:] == keeper * 16
        # Behind other work the launch is hidden. On an idle GPU it counts.
        assert run.saved == pytest.approx(run.taken["copy_"] * (10 - 4 if work_before else 15 - 24))

    # A host that runs far ahead gets no times, and does not wait for them.
    with racing(torchs=(0, 10), ours=(0, 4)) as (card, run):
        for _ in range(30):
            card.step(100)
        assert (card.sides[12:], card.stream.events, run.saved, "undecided" in str(run)) == ("T" * 18, 24, 0, True)
        card.stream.catch_up()

        card.stream.capturing = True
        card.step()
        assert (card.sides[-1], run.saved) == ("T", 0)
        card.stream.capturing = False
        card.step()
        card.stream.capturing = True
        card.step()
        assert (card.sides[-2:], card.stream.events) == ("OO", 24)


def events_time_whole_steps():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    with racing(torchs=(0, 10), ours=(0, 4)) as (card, run):
        comparison = StepComparison(run._run)
        for number in range(44):
            card.step(50)
            optimizer.step()
            if number % 2:
                card.stream.catch_up()
        assert "60.00 s without tritensor and 54.00 s with it" in comparison.finish()


@pytest.mark.parametrize(
    "scenario",
    matrix(
        [nothing_is_compiled_during_a_capture, each_op, a_training_step], quick=[nothing_is_compiled_during_a_capture]
    ),
)
def test_host_tensors(in_own_process, scenario):
    in_own_process(scenario)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a torch that was built for CUDA")
@pytest.mark.parametrize(
    "scenario",
    matrix(
        [
            only_the_chosen_gpu,
            events_time_the_race,
            events_time_whole_steps,
            a_pattern_that_lost_stays_with_torch_on_that_card,
        ],
        quick=[only_the_chosen_gpu, events_time_the_race],
    ),
)
def test_in_front_of_torchs_cuda_kernel(in_own_process, scenario):
    in_own_process(scenario)
