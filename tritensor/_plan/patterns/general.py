"""The fallback, which takes any walk."""

from dataclasses import dataclass

from tritensor._plan.schedule import Problem, Schedule, ceil_div


@dataclass(frozen=True)
class General:
    lanes: int


def propose(problem: Problem) -> Schedule:
    walk, lanes = problem.walk, problem.lanes(1)
    return Schedule(
        pattern="general",
        reason="no faster pattern fits, so each item is located on its own",
        config=General(lanes),
        geometry=(walk.items, problem.indexer.locator(walk.axes)),
        blocks=ceil_div(walk.items, lanes),
        source=walk.source,
        target=walk.target,
        vectors=(1, 1),
        origins=walk.origins,
    )
