"""The planner's entry points, one for each kind of op."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod

from tritensor._plan.elements import BITS, Element, check_cast, promote
from tritensor._plan.forms import CACHE_SIZE, Form
from tritensor._plan.indices import indexer_for
from tritensor._plan.patterns import general, interleaved, ragged, rows, spans, tiles
from tritensor._plan.schedule import DEFAULT_SETTING, Problem, Schedule, Setting
from tritensor._plan.walk import VECTOR_BYTES, Walk, folded, merged, walk_over

# In order of preference. The general pattern takes what is left.
_PROPOSERS = (
    rows.propose,
    interleaved.propose,
    ragged.propose,
    spans.propose_dense,
    interleaved.propose_by_pixel,
    ragged.propose_short,
    tiles.propose,
    spans.propose,
    tiles.propose_sparse,
)


@dataclass(frozen=True)
class Rule:
    """When two items count as equal."""

    common: Element  # the dtype that values are compared in, or BITS
    equal_nan: bool = False
    packed: bool = False  # the walk's items are words, each holding one or more values of `common`
    alias: bool = False  # both sides are the same elements, so only a NaN can differ


@dataclass(frozen=True, eq=False)
class Plan:
    """A copy from the walk's source to its target or, with a rule, a comparison of the two."""

    walk: Walk
    rule: Rule | None = None

    @property
    def moves_words(self) -> bool:
        """Whether items may be regrouped into wider or narrower ones without changing the result."""
        return self.rule.packed if self.rule else self.walk.source.element is self.walk.target.element

    @property
    def traffic(self) -> int:
        """The bytes that must be read or written. What is broadcast counts once."""
        walk = self.walk
        source = prod(axis.size for axis in walk.axes if axis.source) * walk.source.element.size
        target = prod(axis.size for axis in walk.axes if axis.target) * walk.target.element.size
        return source if self.rule and self.rule.alias else source + target

    @cached_property
    def parts(self) -> tuple["Plan", ...]:
        """What a GPU launches. Where an odd count would cost every block its vectors, the last few go alone."""
        walk = self.walk
        *inner, last = walk.axes
        bulk_size = last.size - last.size % VECTOR_BYTES
        if not (inner and 0 < bulk_size < last.size and self.problem().large and self.schedule().vectors[0] == 1):
            return (self,)
        bulk = Plan(walk._replace(axes=(*inner, last._replace(size=bulk_size))), self.rule)
        if bulk.schedule().vectors[0] == 1:
            return (self,)
        starts = walk.source.moved(bulk_size * last.source), walk.target.moved(bulk_size * last.target)
        return bulk, Plan(Walk(merged([*inner, last._replace(size=last.size - bulk_size)]), *starts), self.rule)

    def problem(self, setting: Setting = DEFAULT_SETTING) -> Problem:
        return Problem(self.walk, indexer_for(self.walk), self.moves_words, setting)

    def schedule(self, setting: Setting = DEFAULT_SETTING) -> Schedule:
        walk, problem = self.walk, self.problem(setting)
        # Only host arrays can lie between item boundaries, and the interpreter takes those item by item.
        proposers = _PROPOSERS if walk.source.aligned_to(1) and walk.target.aligned_to(1) else ()
        return next(filter(None, (propose(problem) for propose in proposers)), None) or general.propose(problem)


@lru_cache(CACHE_SIZE)
def plan_copy(source: Form, target: Form, source_phase: int, target_phase: int) -> Plan:
    """The forms have one shape, with elements. A phase is an address modulo 16."""
    check_cast(source.element, target.element)
    walk = walk_over(source, target, source_phase, target_phase)
    return Plan(folded(walk) if source.element is target.element else walk)


@lru_cache(CACHE_SIZE)
def plan_equal(
    source: Form, target: Form, source_phase: int, target_phase: int, equal_nan: bool, bitwise: bool, alias: bool
) -> Plan:
    """As `plan_copy`. With `bitwise` the two have one dtype; with `alias` they are the same elements."""
    walk = walk_over(source, target, source_phase, target_phase)
    common = BITS if bitwise else promote(source.element, target.element)
    equal_nan = equal_nan and common.has_nan
    if source.element is not target.element:
        return Plan(walk, Rule(common, equal_nan))
    # Both sides have the same lazy conj and neg bits, which then change no answer.
    return Plan(folded(walk), Rule(BITS if common.kind in ("int", "uint") else common, equal_nan, True, alias))
