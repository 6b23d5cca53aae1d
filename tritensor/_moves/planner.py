"""From a move's boxes to regions. It is pure, so every executor gets the same plan."""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd

from tritensor._layout import views
from tritensor._layout.layout import Ints, Layout
from tritensor._moves.extras import Extras
from tritensor._moves.move import Box, Move
from tritensor._plan.elements import WORDS, working_float
from tritensor._plan.forms import VECTOR_BYTES, Form
from tritensor._plan.regions import Plan, Region, plan_of
from tritensor._plan.tasks import PLAIN_COPY, Copy, Swap, Term, moves_words
from tritensor._plan.walk import Axis, Walk, folded, walk_over

# What a track of positions is a track of.
_POSITIONS = Form((), (), WORDS[1])


def plan_move(move: Move, sources: Sequence[Form], extras: Extras, target: Form) -> Plan:
    if not target.count:
        return Plan(())
    layouts = [source.layout for source in sources]
    boxes = _boxes(move, layouts, target.layout)
    # A term takes the place of the array that it follows, and the rule then cuts the same boxes from it.
    terms: list[dict[str, Layout]] = [{} for _ in boxes]
    for role, term in ((role, extras.get(role)) for role in ("scale", "bias")):
        if isinstance(term, Form) and move.terms_follow_source:
            seen = [box.read for box in _boxes(move, [views.expand(term.layout, sources[0].shape)], target.layout)]
        elif isinstance(term, Form):
            seen = [box.write for box in _boxes(move, layouts, views.expand(term.layout, target.shape))]
        else:
            continue
        for of_box, view in zip(terms, seen, strict=True):
            of_box[role] = view
    arrays = [*sources, target]
    return Plan(_in_words([_region(move, box, seen, arrays, extras) for box, seen in zip(boxes, terms, strict=True)]))


def plan_copy(source: Form, target: Form) -> Plan:
    """Of all of one array to another of the same shape and element, which has elements."""
    return plan_of(PLAIN_COPY, folded(walk_over([source, target])))


def plan_in_place(move: Move, sources: Sequence[Form], extras: Extras, out: Form) -> Plan | None:
    """For a flip of an array into itself, which needs no temporary. None for any other move."""
    (source, *others), plain = sources, not extras
    if others or not plain or (source.layout, source.element) != (out.layout, out.element) or not out.count:
        return None
    box, *more = _boxes(move, [source.layout], out.layout)
    if more:
        return None
    walk = folded(walk_over([source, out], [box.read, box.write]))
    halves = []
    # Swap the two halves of one flipped axis. An odd size leaves its middle, which the other axes flip likewise.
    while flipped := [place for place, axis in enumerate(walk.axes) if axis.source < 0]:
        # An even size leaves no middle, and a slow axis leaves rows whole.
        place = max(flipped, key=lambda place: (walk.axes[place].size % 2 == 0, place))
        half, odd = divmod(walk.axes[place].size, 2)
        halves.append(walk.part(place, 0, half))
        if not odd:
            break
        walk = walk.part(place, half, 1)
    return plan_of(Swap(), *halves)


def reads_where_it_writes(plan: Plan, role: int | str, distance: int) -> bool:
    """Whether each item of one input, `distance` bytes past the target, is read only to be written to its own place."""
    for region in plan.regions:
        if isinstance(role, int) and region.source != role:
            continue
        if region.windows or role in ("samples", "lengths", "starts"):
            return False
        walk, place = region.walk, 0 if isinstance(role, int) else 2 + getattr(region.task, role).track
        side = (walk.source, walk.target, *walk.tracks)[place]
        alike = (side.element.size, side.start + distance) == (walk.target.element.size, walk.target.start)
        if not alike or any(axis.strides[place] != axis.target for axis in walk.axes if axis.size > 1):
            return False
    return True


def _boxes(move: Move, sources: Sequence[Layout], target: Layout) -> list[Box]:
    """The rule's boxes that have elements. Where its result is broadcast to the target, each gets those dims last."""
    shape = move.rule.shape([source.shape for source in sources])
    added = len(target.shape) - len(shape)
    spread = [dim for dim, size in enumerate(target.shape) if dim < added or shape[dim - added] != size]
    sizes, strides = (tuple(numbers[dim] for dim in spread) for numbers in (target.shape, target.strides))

    def with_spread(view: Layout, more_strides: Ints) -> Layout:
        return Layout(view.shape + sizes, view.strides + more_strides, view.offset)

    return [
        box._replace(
            read=with_spread(box.read, (0,) * len(spread)),
            write=with_spread(box.write, strides),
            overhangs=tuple(each._replace(dim=each.dim + len(box.write.shape)) for each in box.overhangs),
        )
        for box in move.rule.boxes(sources, Layout(shape, target.strides[added:]))
        if 0 not in box.write.shape
    ]


def _region(move: Move, box: Box, terms: dict[str, Layout], arrays: Sequence[Form], extras: Extras) -> Region:
    # A box that is only filled reads nothing, but its walk needs a source all the same.
    index = -1 if box.source is None else box.source
    source, target, shape = arrays[index], arrays[-1], box.write.shape
    given = {"starts" if role == "lengths" else role: extra for role, extra in extras.items() if role != "fill"}
    shifts = given.get("starts")
    # Per-sample values vary along dim 0 and, under `vmap`, along further leading dims.
    batch_rank = len(shifts.shape) - box.has_columns if shifts else 0
    seen = dict(terms)
    if box.wanted is not None:
        seen["samples"] = _on_dims(shape, 0, given["samples"].strides)
    tracked = list(seen)
    if shifts:
        seen["starts"] = _on_dims(shape, 0, shifts.strides[:batch_rank])

    positions = [_on_dims(shape, overhang.dim, (1,)) for overhang in box.overhangs]
    walked = box.read, box.write, *(seen[role] for role in tracked), *positions
    walk = walk_over(
        [source, target, *(given[role] for role in tracked), *[_POSITIONS] * len(positions)],
        [Layout(shape[batch_rank:], view.strides[batch_rank:], view.offset) for view in walked],
    )

    def steps(dim: int, views: dict[str, Layout]) -> Axis:
        sides = box.read.strides[dim] * source.element.size, box.write.strides[dim] * target.element.size
        return Axis(shape[dim], *sides, tuple(views[role].strides[dim] if role in views else 0 for role in given))

    batch, windows = tuple(steps(dim, seen) for dim in range(batch_rank)), []
    following = terms if move.terms_follow_source else {}
    for place, (dim, window, moves) in enumerate(box.overhangs):
        step = steps(dim, following).stepped(int(moves and batch_rank > 0), 1)
        column = place * shifts.strides[-1] if batch else 0
        windows.append(window._replace(column=column, source_step=step.source, extra_steps=step.tracks))

    overhanging = [overhang.dim for overhang in box.overhangs if overhang.moves]
    walk = walk._replace(
        source=walk.source._replace(
            period=gcd(VECTOR_BYTES, *(axis.source for axis in batch), *(each.source_step for each in windows)),
            fence_alignment=gcd(VECTOR_BYTES, source.phase + source.low, source.phase + source.high)
            * bool(overhanging),
        ),
        target=walk.target._replace(period=gcd(VECTOR_BYTES, *(axis.target for axis in batch))),
    )
    found = {
        role: Term(
            place,
            extra.element if isinstance(extra, Form) else None,
            tracked.index(role) if role in tracked else 0,
            role in following and any(following[role].strides[dim] for dim in overhanging),
        )
        for place, (role, extra) in enumerate(given.items())
    }
    scale, bias, samples, starts = map(found.get, ("scale", "bias", "samples", "starts"))
    task = Copy(scale, bias, samples, starts, "fill" in extras, wanted=box.wanted, windows=len(windows))
    if task.terms:
        task = replace(task, work=working_float(source.element, target.element))
    if task.takes_fill and (windows or box.source is None):
        task = replace(task, outside="zero" if move.terms_follow_source else "fill")
    return Region(walk, task, index, tuple(windows), batch, fence=range(source.low, source.high))


def _on_dims(shape: Ints, first: int, strides: Ints) -> Layout:
    """A view with these strides from dim `first` on, which stays put along every other dim."""
    return Layout(shape, (*[0] * first, *strides, *[0] * (len(shape) - first - len(strides))))


def _in_words(regions: list[Region]) -> tuple[Region, ...]:
    """Regions that only move bits are folded into wider words.

    Regions can share code only if their words are alike, and each width is another compilation. So those of a join or
    a roll get 16-byte words or none, unless all have the same short run.
    """
    walks = {place: region.walk for place, region in enumerate(regions) if moves_words(region.walk, region.task)}
    words: dict[int, Walk] = {place: folded(walk) for place, walk in walks.items()}
    if any(region.batch for region in regions) or len({region.task for region in regions}) < len(regions):
        widths = {word.item_bytes for word in words.values()}
        runs = {walk.axes[0].size * walk.item_bytes for walk in walks.values()}
        if widths != {VECTOR_BYTES} and not (len(widths) == len(runs) == 1 and max(runs) <= 4 * VECTOR_BYTES):
            words = {place: folded(walk, 1) for place, walk in walks.items()}
    return tuple(region._replace(walk=words.get(place, region.walk)) for place, region in enumerate(regions))
