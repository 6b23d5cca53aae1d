"""Who keeps a kind, by a clock that the test winds."""

import random
import time
import tracemalloc
from itertools import chain, repeat

import pytest
import torch

import tritensor as tt
from tests.accelerate.outcomes import OtherLibrary, noise, visible
from tests.accelerate.test_results import TAKEN
from tritensor._accelerate import stopwatch, takeover
from tritensor._accelerate.calls import CALLS
from tritensor._arrays import devices

X = torch.arange(600.0).view(20, 30)


class Script:
    """A flip takes `torchs(x)` or `ours(x)` seconds. `sides` has a letter for each that was made."""

    def __init__(self, monkeypatch):
        self.now, self.sides = 0.0, ""
        monkeypatch.setattr(stopwatch, "perf_counter", lambda: self.now)
        monkeypatch.setattr(takeover, "perf_counter", lambda: self.now)
        monkeypatch.setitem(CALLS, "flip", lambda x, dims: self._pass("O", self.ours, x) or tt.flip(x, dims))
        self.slowed = OtherLibrary("flip", hook=lambda x, dims: self._pass("T", self.torchs, x))

    def _pass(self, side, seconds, x):
        self.sides += side
        self.now += seconds(x)

    def run(self, torchs, ours, tensors=(X,) * 40):
        self.torchs, self.ours = torchs, ours
        with tt.accelerate(device="cpu", min_bytes=0, race=True) as run:
            for x in tensors:
                x.flip(0)
        return run


@pytest.fixture
def script(monkeypatch):
    script = Script(monkeypatch)
    yield script
    script.slowed.remove()


def times(*seconds):
    """The last goes on for ever."""
    left = chain(seconds, repeat(seconds[-1]))
    return lambda x: next(left)


@pytest.mark.parametrize(
    ("torchs", "ours", "keeper"),
    [
        ([2], [1], "O"),
        ([1], [2], "T"),
        ([1], [1], "T"),
        ([1], [0.97], "T"),
        # First calls.
        ([2], [900, 1], "O"),
        ([900, 1], [2], "T"),
        # One noisy sample, on either side and in either direction.
        *[([2], [1] * place + [900, 1], "O") for place in (1, 2, 3)],
        ([2, 0.1, 2], [1], "O"),
        ([1, 900, 1], [2], "T"),
        ([1], [2, 0.1, 2], "T"),
        # Times that mingle.
        ([1, 1.2, 0.8, 1.1, 0.9, 1], [1, 0.85, 1.15, 0.9, 1.05, 0.88], "T"),
    ],
)
def test_the_faster_side_keeps_the_kind(script, torchs, ours, keeper):
    run = script.run(times(*torchs), times(*ours))
    assert (script.sides[:8], script.sides[12:]) == ("TOOTOTTO", keeper * 28)
    assert run.taken["flip"] == script.sides.count("O")


def test_saved_is_net_of_lost_races(script):
    wide = X.double()
    run = script.run(times(3), lambda x: 1 if x is X else 8, [X, wide] * 30)
    # 26 calls won 2 seconds each, and 4 lost 5 each.
    assert (run.taken["flip"], run.saved) == (30, pytest.approx(26 * 2 - 4 * 5))
    assert [" ".join(line.split()) for line in str(run).splitlines()] == [
        "tritensor took 30 of torch's calls: 30 flip. By the times measured, that saved 32.00 s.",
        "calls torch tritensor kept by kind, by its first call",
        "30 3.00 s 1.00 s tritensor flip [0] of 20x30 float32 contiguous",
        "30 3.00 s 8.00 s torch flip [0] of 20x30 float64 contiguous",
    ]
    assert script.run(times(1), times(2)).saved == pytest.approx(-4)


def test_compiling_is_shown_apart(script):
    compiles = iter([True, False, True, True, True])

    def ours(x):
        if next(compiles, False):
            for listener in devices.before_compiling:
                listener()
            return 100
        return 1

    run = script.run(times(2), ours)
    assert (script.sides[20:], run.saved) == ("O" * 20, pytest.approx(run.taken["flip"]))
    assert "Compiling took 400.0 s" in str(run)


def test_far_sizes_and_other_layouts_have_races_of_their_own(script):
    large = torch.zeros(640, 30)
    script.run(lambda x: 1 + x.numel() / 600, lambda x: 4 if x.is_contiguous() else 1, [X, large, X.T] * 20)
    assert script.sides[36:] == "TOO" * 8


def test_two_lines_that_share_a_kind_both_run_on_both_sides(script):
    """One of them finds the GPU idle. In plain turns it would always fall to the same side."""
    idle, busy = X, X.clone()
    script.run(lambda x: 12 if x is idle else 2, lambda x: 14 if x is idle else 4, [idle, busy] * 20)
    assert script.sides[14:] == "T" * 26


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("ours", "keeper"), [(0.5, "O"), (2, "T")])
def test_new_lengths_at_every_step_settle(script, seed, ours, keeper):
    lengths = random.Random(seed).sample(range(100, 400), 60)
    script.run(lambda x: x.numel(), lambda x: ours * x.numel(), [torch.zeros(2, each, 8).mT for each in lengths])
    assert script.sides[20:] == keeper * 40


@pytest.mark.exhaustive
def test_memory_does_not_grow_with_the_steps(script):
    script.torchs, script.ours, memory = times(1), times(2), torch.zeros(40_000)

    def train(lengths):
        for length in lengths:
            memory.as_strided((2, length), (length, 1)).flip(0)
            script.sides = ""

    with tt.accelerate(device="cpu", min_bytes=0, race=True):
        tracemalloc.start()
        try:
            # Enough to fill the bounded caches.
            train(range(10_000, 14_500))
            before = tracemalloc.get_traced_memory()[0]
            train(range(14_500, 17_000))
            assert tracemalloc.get_traced_memory()[0] - before < 50_000
        finally:
            tracemalloc.stop()


def test_a_run_with_no_race_takes_what_a_racing_one_has_lost(script):
    script.torchs, script.ours = times(1), times(2)
    with tt.accelerate(device="cpu", min_bytes=0, race=True) as racing:
        [X.flip(0) for _ in range(10)]
        with tt.accelerate(device="cpu", min_bytes=0) as plain:
            X.flip(0)
    assert (racing.taken["flip"], plain.taken["flip"], plain.saved) == (5, 1, None)


@pytest.mark.parametrize("name", TAKEN)
def test_a_race_changes_no_result(device, name):
    (op, call), x = TAKEN[name], noise((4, 6, 5, 8), device=device)

    def result():
        return torch.utils._pytree.tree_map(visible, call(x))

    expected = result()
    with tt.accelerate(device=device, min_bytes=0, race=True) as run:
        found = [result() for _ in range(4)]
    assert (found, run.taken[op] >= 2) == ([expected] * 4, True)


def test_what_torch_calls_for_its_own_side_is_not_raced():
    """On the host, its roll is a cat."""
    with tt.accelerate(device="cpu", min_bytes=0, race=True) as run:
        [X.roll(1, 1) for _ in range(8)]
        X.clone()
    assert (run.taken, "cat" in str(run)) == ({"roll": 4}, False)
    assert str(run).endswith("Left with torch:\n        1  dense, so already at full speed")


def test_the_real_clock_finds_a_side_that_sleeps(monkeypatch):
    monkeypatch.setitem(CALLS, "flip", lambda x, dims: time.sleep(0.02) or tt.flip(x, dims))
    with tt.accelerate(device="cpu", min_bytes=0, race=True) as run:
        [X.flip(0) for _ in range(30)]
    assert (run.taken["flip"] <= 6, run.saved < 0) == (True, True)
