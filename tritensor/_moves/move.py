"""A move is a call that has been checked. Dynamo traces this file, so it reads no address and no cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Complex, Real
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tritensor._arrays.dtypes import as_element
from tritensor._layout import formats
from tritensor._layout.arguments import wrap_dims
from tritensor._layout.layout import Ints, Layout
from tritensor._layout.overlap import SEARCH_LIMIT
from tritensor._plan.elements import FLOAT32, Element, check_cast, check_has_values
from tritensor._plan.forms import Form, check_same_device
from tritensor._plan.regions import Window


class Overhang(NamedTuple):
    """A dim on which a box may read past an end of its source."""

    dim: int
    window: Window
    moves: bool = True  # per-sample values move what is read, and not only what counts as inside


class Box(NamedTuple):
    """Two views of one shape: the elements of `read` go to those of `write`."""

    read: Layout
    write: Layout
    source: int | None = 0  # which source `read` is a view of; with None, the box is filled
    wanted: bool | None = None  # only the samples whose entry in `samples` is this
    overhangs: tuple[Overhang, ...] = ()  # what lies outside is filled or, in a call with no fill, left alone
    has_columns: bool = False  # `starts` has a last dim, with one value for each overhang


@dataclass(frozen=True)
class Rule(ABC):
    """Which element goes where. This is all that tells one op from another.

    Its dims count from the end, so that it still holds once `vmap` or a broadcast has put dims in front. Its fields
    are ints or tuples of them, so that a torch operator can carry it.
    """

    named: ClassVar[dict[str, type["Rule"]]] = {}
    joins: ClassVar[bool] = False  # it takes a list of sources

    dims: Ints  # of the source; an element keeps its index on every other

    def __init_subclass__(cls) -> None:
        Rule.named[cls.__name__] = cls

    @abstractmethod
    def boxes(self, sources: Sequence[Layout], target: Layout) -> Iterator[Box]:
        """Between them they write each element of the target once."""

    def shape(self, sources: Sequence[Ints]) -> Ints:
        """Of the result."""
        return sources[0]

    def preserved_strides(self, sources: Sequence[Layout]) -> Ints:
        """Of the result, under `memory_format="preserve"`."""
        shape, strides, _ = sources[0]
        if self.shape([shape]) == shape:
            return formats.preserved_strides(shape, strides)
        return formats.packed_strides(self.shape([shape]), formats.stride_order(shape, tuple(map(abs, strides))))

    def backward(self, source: Ints) -> "Rule":
        """The rule that carries a gradient back to a source of this shape. Most rules undo themselves."""
        return self


class Extras(NamedTuple):
    """What a call takes besides its sources. Each is None, a number or an array. A check sees an array's form."""

    scale: Any = None
    bias: Any = None
    samples: Any = None
    starts: Any = None  # the per-sample values of overhangs: a crop's starts, or lengths
    fill: Any = None

    def map(self, function: Callable[[str, Any], object]) -> "Extras":
        """With each one that is given and may be an array replaced by `function(role, value)`."""
        scale, bias, samples, starts = [
            None if x is None else function(role, x) for role, x in zip(ROLES, self[:-1], strict=True)
        ]
        return Extras(scale, bias, samples, starts, self.fill)


ROLES = "scale", "bias", "samples", "starts"
NO_EXTRAS = Extras()


class Move(NamedTuple):
    rule: Rule
    shape: Ints  # of the result. With `out`, the rule's result is broadcast to it.
    element: Element
    order: Ints | None = None  # the result's dims from fastest to slowest, or None to follow the sources
    # Terms are indexed as the result is. In a gradient they are indexed as the source, and come before the fill.
    terms_follow_source: bool = False
    in_place: bool = False  # `out` is the source, and autograd may be recording it

    def strides(self, sources: Sequence[Layout]) -> Ints:
        if self.order is None and self.shape == self.rule.shape([source.shape for source in sources]):
            return self.rule.preserved_strides(sources)
        return formats.packed_strides(self.shape, self.order or reversed(range(len(self.shape))))


# Takes the forms of the sources, the extras and `out`, then an op's own arguments. None asks for the source itself.
Check = Callable[..., Move | None]


def checked(
    rule: Rule,
    sources: Sequence[Form],
    extras: Extras,
    out: Form | None,
    dtype: object,
    memory_format: object,
    usual: Element | None = None,
) -> Move:
    """The checks that every op shares. `usual` is the result's element where nothing asks for another."""
    first, shape = sources[0], rule.shape([source.shape for source in sources])
    wanted, name = None if dtype is None else as_element(dtype), formats.as_format(memory_format)
    has_terms = extras.scale is not None or extras.bias is not None
    element = wanted or usual or (FLOAT32 if has_terms and not first.element.has_nan else first.element.plain)
    if out is not None:
        _check_out(out, shape, wanted, name)
        shape, element = out.shape, out.element.plain
    for form in (*sources, *extras, out):
        if isinstance(form, Form):
            check_same_device(first, form)
    for source in sources:
        check_cast(source.element, element)
    for role, term in (("scale", extras.scale), ("bias", extras.bias)):
        if term is not None:
            _check_term(role, term, shape, (first.element, element))
    if extras.fill is not None:
        check_fits(extras.fill, first.element)
    return Move(rule, shape, element, None if name == formats.PRESERVE else formats.format_order(shape, name))


def from_the_end(dims: Ints, rank: int) -> Ints:
    return tuple([dim - rank for dim in wrap_dims(dims, rank)])


def as_number(name: str, value: object) -> float:
    if isinstance(value, Real) or (isinstance(value, np.generic) and np.can_cast(value.dtype, np.float64)):
        try:
            return float(value)
        except OverflowError:
            raise ValueError(f"{name} is beyond the range of float64; pass math.inf if that is meant") from None
    if isinstance(value, Complex):
        raise TypeError(f"{name} {value!r} is complex; scale and bias must be real")
    raise TypeError(f"{name} must be a number or an array, not {type(value).__name__}; convert it with np.asarray")


def check_fits(number: complex, element: Element) -> None:
    """Whether a number can be written as this element."""
    if isinstance(number, complex) and element.kind not in ("complex", "bool"):
        raise TypeError(f"{number} is a complex128, and as {element.name} would lose its imaginary part")
    if number != 0:
        check_has_values(element)
    if isinstance(number, int) and element.kind in ("int", "uint"):
        highest = 2 ** (8 * element.size - (element.kind == "int")) - 1
        lowest = -highest - 1 if element.kind == "int" else 0
        # torch lets a negative number wrap into an unsigned dtype.
        if not (lowest or -highest) <= number <= highest:
            raise ValueError(f"{number} does not fit {element.name}; use {lowest} to {highest}")


def check_per_sample(name: str, values: Form, kinds: tuple[str, ...], shape: Ints, x: Form) -> None:
    """`values` has an entry of this `shape` for each index on dim 0 of `x`."""
    what = "a bool" if kinds == ("bool",) else "an integer"
    if values.element.kind not in kinds:
        raise TypeError(f"{name} has dtype {values.element.name}; pass {what} array")
    if not x.shape or values.shape != (x.shape[0], *shape):
        raise ValueError(
            f"{name} has shape {values.shape}; pass shape {(*x.shape[:1], *shape)}, "
            f"with one entry for each index on dim 0 of shape {x.shape}"
        )


def check_spares_samples(name: str, dims: Ints, x: Form) -> None:
    if -len(x.shape) in dims:
        given = tuple([dim + len(x.shape) for dim in dims])
        raise ValueError(f"dims {given} hold 0, along which {name} varies; move that dim in a call of its own")


def check_distinct(out: Form) -> None:
    overlaps = out.overlaps_itself()
    if overlaps is not False:
        verdict = "overlaps itself" if overlaps else f"may overlap itself ({SEARCH_LIMIT} steps did not decide)"
        raise ValueError(f"the output of shape {out.shape} and strides {out.strides} {verdict}; write to a clone")


def _check_out(out: Form, shape: Ints, wanted: Element | None, memory_format: str) -> None:
    if wanted is not None and wanted.name != out.element.name:
        raise ValueError(f"dtype {wanted.name} contradicts out, which is {out.element.name}; leave dtype out")
    if memory_format != formats.PRESERVE and not out.is_in(memory_format):
        raise ValueError(f"memory_format {memory_format!r} contradicts the strides of out; leave memory_format out")
    _check_broadcasts("the input", shape, out.shape)
    check_distinct(out)


def _check_term(role: str, term: Form | float, shape: Ints, sides: tuple[Element, Element]) -> None:
    for element in (*sides, *([term.element] if isinstance(term, Form) else [])):
        check_has_values(element)
        if element.kind == "complex":
            raise TypeError(f"scale and bias do not apply to {element.name}; they and the arrays must be real")
    if isinstance(term, Form):
        _check_broadcasts(role, term.shape, shape)


def _check_broadcasts(name: str, shape: Ints, result: Ints) -> None:
    added = len(result) - len(shape)
    # With `|` and not `or`, a size that depends on data need not be decided.
    if added < 0 or not all((size == 1) | (size == result[added + dim]) for dim, size in enumerate(shape)):
        raise ValueError(
            f"{name} of shape {shape} does not broadcast to the result's {result}; "
            "dims line up from the last, so add dims of size 1 after a channel dim"
        )
