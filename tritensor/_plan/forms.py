"""A form is everything about an array that planning needs, except its address."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod

from tritensor._layout import views
from tritensor._layout.layout import Ints, Layout, check_shape, reach
from tritensor._plan.elements import Element

# Entries in each of the package's caches. Training shapes change every step, so none may grow for ever.
CACHE_SIZE = 2048


@dataclass(frozen=True, eq=False, slots=True)
class Form:
    """Hashed by identity, which keeps the caches downstream cheap. Make one with `form_of`."""

    shape: Ints
    strides: Ints
    element: Element
    count: int
    # The elements lie in bytes [low, high) from the address of the first.
    low: int
    high: int


@lru_cache(CACHE_SIZE)
def form_of(shape: Ints, strides: Ints, element: Element) -> Form:
    shape = tuple(shape)
    check_shape(shape)
    count = prod(shape)
    low, last = reach(shape, strides) if count else (0, -1)
    return Form(shape, strides, element, count, low * element.size, (last + 1) * element.size)


@lru_cache(CACHE_SIZE)
def flipped_form(form: Form, dims: Ints) -> tuple[Form, int]:
    """The form with `dims` reversed, and the distance in bytes to its first element."""
    shape, strides, offset = views.flipped(Layout(form.shape, form.strides), dims)
    return form_of(shape, strides, form.element), offset * form.element.size


@lru_cache(CACHE_SIZE)
def expanded_form(form: Form, shape: Ints) -> Form:
    return form_of(shape, views.expand(Layout(form.shape, form.strides), shape).strides, form.element)
