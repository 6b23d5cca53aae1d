"""The planner's entry points, one for each op. The forms given to one have the same shape, with elements."""

from dataclasses import replace
from functools import lru_cache
from math import gcd

from tritensor._layout.formats import CONTIGUOUS, format_strides
from tritensor._layout.layout import Ints
from tritensor._plan.elements import BITS, ELEMENTS, WORDS, check_cast, promote, working_float
from tritensor._plan.forms import CACHE_SIZE, flipped_form, form_of
from tritensor._plan.plans import Plan
from tritensor._plan.tasks import Compare, Copy, Equal, Fingerprint, Swap, Term
from tritensor._plan.walk import VECTOR_BYTES, Placed, Walk, folded, walk_over

# In place of an array for a term that is one number. Its value is no part of the plan.
NUMBER = "number"


@lru_cache(CACHE_SIZE)
def plan_copy(
    source: Placed,
    target: Placed,
    dims: Ints = (),
    scale: Placed | str | None = None,
    bias: Placed | str | None = None,
    samples: Placed | None = None,
    terms_follow_source: bool = False,
) -> Plan:
    """The source, flipped on `dims` in all of it or in the chosen `samples`. Terms are indexed as the target is.

    A gradient needs `terms_follow_source`, which flips them along with the source.
    """
    check_cast(source[0].element, target[0].element)
    arrays, terms = [source, target], list[Term | None]()
    for given in (scale, bias):
        extra = sum(term is not None for term in terms)
        if isinstance(given, tuple):
            terms.append(Term(extra, given[0].element, len(arrays) - 2))
            arrays.append(given)
        else:
            terms.append(Term(extra) if given else None)
    work = working_float(source[0].element, target[0].element) if scale or bias else None
    task = Copy(terms[0], terms[1], work)
    turned = [0, *range(2, len(arrays))] if terms_follow_source else [0]
    if samples is None:
        return _copy_plan(_walk_flipped(arrays, turned, dims), task)
    rest = _copy_plan(_walk_flipped([*arrays, samples], [], ()), replace(task, wanted=False))
    return replace(_copy_plan(_walk_flipped([*arrays, samples], turned, dims), replace(task, wanted=True)), rest=rest)


def _copy_plan(walk: Walk, task: Copy) -> Plan:
    plan = Plan(walk, task)
    return Plan(folded(walk), task) if plan.moves_words else plan


def _walk_flipped(arrays: list[Placed], turned: list[int], dims: Ints) -> Walk:
    """With the arrays at these places flipped. Starts count from their own addresses, so a call needs no views."""
    forms, distances = zip(
        *(flipped_form(form, dims if place in turned else ()) for place, (form, _) in enumerate(arrays)), strict=True
    )
    return walk_over([(form, phase) for form, (_, phase) in zip(forms, arrays, strict=True)], distances)


@lru_cache(CACHE_SIZE)
def plan_flip_in_place(array: Placed, dims: Ints) -> tuple[Plan, ...]:
    """Swaps the two halves of one flipped axis. An odd size leaves its middle, which the other axes flip likewise."""
    walk, plans = folded(_walk_flipped([array, array], [0], dims)), []
    while flipped := [place for place, axis in enumerate(walk.axes) if axis.source < 0]:
        # An even size needs no second launch, and a slow axis leaves rows whole.
        place = max(flipped, key=lambda place: (walk.axes[place].size % 2 == 0, place))
        half, odd = divmod(walk.axes[place].size, 2)
        plans.append(Plan(walk.part(place, 0, half), Swap()))
        if not odd:
            break
        walk = walk.part(place, half, 1)
    return tuple(plans)


@lru_cache(CACHE_SIZE)
def plan_equal(first: Placed, second: Placed, equal_nan: bool, bitwise: bool, alias: bool) -> Plan:
    """With `bitwise` the two have one dtype; with `alias` they are the same elements."""
    walk = walk_over([first, second])
    source, target = walk.source.element, walk.target.element
    common = BITS if bitwise else promote(source, target)
    equal_nan = equal_nan and common.has_nan
    if source is not target:
        return Plan(walk, Equal(common, equal_nan))
    # Both sides have the same lazy conj and neg bits, which then change no answer.
    return Plan(folded(walk), Equal(BITS if common.kind in ("int", "uint") else common, equal_nan, True, alias))


@lru_cache(CACHE_SIZE)
def plan_compare(actual: Placed, expected: Placed, equal_nan: bool) -> Plan:
    shape, elements = actual[0].shape, (actual[0].element, expected[0].element)
    positions = form_of(shape, format_strides(shape, CONTIGUOUS), WORDS[1])
    exact = [element for element in elements if not element.has_nan]
    wide = any(element.size >= 4 for element in exact) or any(element.part.size == 8 for element in elements)
    task = Compare(
        work=ELEMENTS["float64" if wide else "float32"],
        equal_nan=equal_nan and not exact,
        integers=len(exact) == 2 and any(element.size == 8 for element in exact),
        paired=elements[0] if elements[0] is elements[1] is ELEMENTS["bfloat16"] else None,
    )
    return Plan(walk_over([actual, expected, (positions, 0)]), task)


@lru_cache(CACHE_SIZE)
def plan_fingerprint(array: Placed, whole: Ints, corner: Ints) -> tuple[Plan, ...]:
    """The array is the box that starts at index `corner` of one whose shape is `whole`."""
    form, element = array[0], array[0].element
    strides = tuple(stride * element.size for stride in format_strides(whole, CONTIGUOUS))
    origin = sum(index * stride for index, stride in zip(corner, strides, strict=True))
    walk = walk_over([array, array, (form_of(form.shape, strides, WORDS[1]), 0)], (0, 0, origin))
    task = Fingerprint(element.kind == "bool")
    if element is not element.plain:
        return (Plan(walk, task),)
    return tuple(Plan(_in_groups(part), task) for part in _at_group_edges(walk))


def _at_group_edges(walk: Walk) -> list[Walk]:
    """One long run is cut where its whole 16-byte groups begin and end, so that its odd ends do not narrow them."""
    size, (run, *outer) = walk.source.element.size, walk.axes
    head = -walk.origins[0] % VECTOR_BYTES // size
    body = (run.size - head) * size // VECTOR_BYTES * VECTOR_BYTES // size
    if outer or run.strides != (1, 1, size) or body * size < 4096:
        return [walk]
    cuts = (0, head), (head, body), (head + body, run.size - head - body)
    return [walk.part(0, start, length) for start, length in cuts if length]


def _in_groups(walk: Walk) -> Walk:
    """Folded into words that are aligned in row-major order too, and so lie within one group."""
    size, (step, *outer) = walk.source.element.size, (axis.tracks[0] for axis in walk.axes)
    return folded(walk, gcd(VECTOR_BYTES, *walk.origins, *outer) if step == size else size)
