"""What a launch of several regions, or of windows that move at run time, asks of the patterns."""

import numpy as np
import pytest

from tritensor._plan.elements import ELEMENTS
from tritensor._plan.tasks import PLAIN_COPY
from tritensor._plan.walk import Axis, Side, Walk
from tritensor.kernels.patterns import schedule_alike

HALF = ELEMENTS["float16"]


def box(width, height, source_pitch, target_pitch, source_start=0, target_start=0):
    start = Walk((), Side(HALF, 0, 0).moved(source_start), Side(HALF, 0, 0).moved(target_start))
    return start.along([Axis(width, 1, 1), Axis(height, source_pitch, target_pitch)])


def cat(rng, height):
    widths = rng.integers(100, 900, 3).tolist()
    return [box(width, height, width, sum(widths), 0, sum(widths[:k])) for k, width in enumerate(widths)]


def roll(rng, height):
    width = int(rng.integers(200, 900))
    shift = int(rng.integers(1, width))
    return [box(width - shift, height, width, width, 0, shift), box(shift, height, width, width, width - shift, 0)]


def shape_of(nest):
    return tuple(map(shape_of, nest)) if isinstance(nest, tuple) else None


@pytest.mark.parametrize("height", [20, 20_000])
@pytest.mark.parametrize("regions", [cat, roll])
def test_200_calls_give_few_mixes_of_signatures(regions, height):
    rng = np.random.default_rng(0)
    calls = [schedule_alike(regions(rng, height), PLAIN_COPY) for _ in range(200)]
    mixes = {frozenset((s.config, s.vectors, s.bits, shape_of(s.geometry)) for s in call) for call in calls}
    # The fourth is that of a rare roll whose two parts both have short rows.
    assert len(mixes) <= (4 if regions is roll else 2), [[signature[0] for signature in mix] for mix in mixes]
