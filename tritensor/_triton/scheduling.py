"""Giving each region of a plan its access pattern. A region is first cut up where that wins it aligned accesses."""

from collections.abc import Iterator
from itertools import product
from math import gcd
from typing import NamedTuple

from tritensor._plan.forms import VECTOR_BYTES
from tritensor._plan.regions import Plan, Region
from tritensor.kernels.patterns import schedule, schedule_alike
from tritensor.kernels.schedule import Schedule, Setting, is_large


class Scheduled(NamedTuple):
    region: Region
    schedule: Schedule


def is_large_plan(plan: Plan) -> bool:
    return is_large(_bytes_visited(plan))


def scheduled(plan: Plan, setting: Setting) -> list[Scheduled]:
    total, regions = _bytes_visited(plan), list(plan.regions)
    if is_large(total):
        regions = [part for region in regions for part in _by_target_phase(region)]
    families: dict[object, list[Region]] = {}
    for region in regions:
        families.setdefault((region.task, region.walk.source.element, region.walk.target.element), []).append(region)
    found: list[Scheduled] = []
    for family in families.values():
        walks, task = [region.walk for region in family], family[0].task
        if len(family) == 1 and (len(regions) == 1 or family[0].chooses) and not family[0].batch:
            found.append(Scheduled(family[0], schedule(walks[0], task, setting, total)))
        else:
            found += map(Scheduled, family, schedule_alike(walks, task, setting, total))
    return found


def main_region(plan: Plan) -> Scheduled:
    """The one with the most traffic, at the default setting."""
    return max(scheduled(plan, Setting()), key=lambda pair: pair.region.traffic)


def _bytes_visited(plan: Plan) -> int:
    each = (r.walk.items * r.walk.pair_bytes * r.samples // (2 if r.chooses else 1) for r in plan.regions)
    return sum(each)


def _by_target_phase(region: Region) -> Iterator[Region]:
    """Patterns must know where the target's vectors begin, which can differ from sample to sample.

    Samples of 1,000 bytes begin 0, 8, 0, 8, ... bytes into a vector, so even and odd ones get a region each.
    """
    counts = [VECTOR_BYTES // gcd(VECTOR_BYTES, axis.target) for axis in region.batch]
    for firsts in product(*(range(min(count, axis.size)) for count, axis in zip(counts, region.batch, strict=True))):
        walk, batch, skipped = region.walk, [], [0] * len(region.batch[0].tracks) if region.batch else []
        for first, count, axis in zip(firsts, counts, region.batch, strict=True):
            source = walk.source.moved(first * axis.source // walk.source.element.size)
            target = walk.target.moved(first * axis.target // walk.target.element.size)
            walk = walk._replace(source=source, target=target._replace(period=VECTOR_BYTES))
            batch.append(axis.stepped(count, len(range(first, axis.size, count))))
            for place, step in enumerate(axis.tracks):
                skipped[place] += first * step
        yield region._replace(
            walk=walk, batch=tuple(batch), extra_starts=tuple(skipped) if max(counts, default=1) > 1 else ()
        )
