"""Both sides share their fastest axis, but its length or its starts are not aligned."""

from dataclasses import dataclass

from tritensor._plan.schedule import Problem, Schedule, ceil_div


@dataclass(frozen=True)
class Ragged:
    lanes: int
    vector: int
    step: int  # of the source along a row: 1, -1, or 0 for a broadcast
    margin: int  # items kept clear at each end of a row, so that whole source words lie inside it
    edges: int  # items from the ends of its row that each lane moves besides its vector
    words: bool


def propose(problem: Problem) -> Schedule | None:
    return _propose(problem, edges=1) or _propose(problem, edges=3)


def propose_short(problem: Problem) -> Schedule | None:
    """For bytes, even rows that are mostly ends cost less than a load for every item."""
    return _propose(problem, edges=7) if problem.large and problem.walk.item_bytes == 1 else None


def _propose(problem: Problem, edges: int) -> Schedule | None:
    walk, vector = problem.walk, problem.vector
    row, *outer = walk.axes
    if row.target != 1 or abs(row.source) > 1 or vector < 4:
        return None
    size = walk.source.element.size
    margin = 4 // size if size < 4 and row.source else 0
    # As many as fit wherever the row starts, so that every row has the same number.
    vectors = (row.size - (vector - 1) - 2 * margin) // vector
    leftover = row.size - vectors * vector
    if leftover > edges * vectors:
        return None

    count, lanes = (
        vectors * (walk.items // row.size),
        problem.lanes(vector, halved=not (problem.short_rows and problem.words)),
    )
    source_skip, target_skip = (side.phase // side.element.size for side in (walk.source, walk.target))
    return Schedule(
        pattern="ragged",
        reason=f"both sides run along rows of {row.size} items that do not keep to 16-byte boundaries",
        config=Ragged(lanes, vector, row.source, margin, edges, problem.words),
        geometry=(
            count,
            problem.indexer.divisor(vectors),
            leftover,
            (source_skip, target_skip),
            problem.indexer.locator(outer),
            *problem.indexer.steps(row.tracks),
        ),
        blocks=ceil_div(count, lanes),
        source=walk.source.moved(-source_skip),
        target=walk.target.moved(-target_skip),
        vectors=(vector, vector),
        origins=walk.origins,
    )
