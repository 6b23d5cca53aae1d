"""`--match-values`: finding a leaf's values on the other side, under any name and in any order.

A sum of the elements' hashes does not depend on their order. So one read of each leaf sorts them all into groups, and
only a leaf that has one candidate is read again, to tell how the two are arranged.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tritensor as tt
from tritensor._comparing.compare import pieces_of
from tritensor._comparing.leaves import operand_of, text_of
from tritensor._comparing.states import container_of
from tritensor._diff.leaves import as_numpy
from tritensor._layout.layout import Ints
from tritensor._plan.elements import ELEMENTS

Hashes = NDArray[np.uint64]

# Elements hashed at a time: few enough to stay in a core's cache.
_PIECE = 2**15
# Orders of dims that are tried in full. There is more than one only where the values are highly regular.
_MOST_ORDERS = 24


class Match(NamedTuple):
    name: str  # in ACTUAL
    how: str  # "same", "transposed" or "reordered"


class Matches(NamedTuple):
    """Both are by the names of EXPECTED."""

    found: dict[str, Match]
    ambiguous: dict[str, list[str]]  # the leaves that have several candidates


class Candidates(NamedTuple):
    names: Sequence[str]
    load: Callable[[str], object]


def match_values(actual: Candidates, expected: Candidates, check_dtype: bool) -> Matches:
    groups = defaultdict(list)
    for name in actual.names:
        if (key := _key(actual.load(name), check_dtype)) is not None:
            groups[key].append(name)
    matches = Matches({}, {})
    for name in expected.names if groups else ():
        leaf = expected.load(name)
        others = groups.get(_key(leaf, check_dtype), [])
        if len(others) == 1:
            matches.found[name] = Match(others[0], _how(actual.load(others[0]), leaf))
        elif others:
            matches.ambiguous[name] = others
    return matches


def _key(leaf: object, check_dtype: bool) -> Hashable:
    """Equal for leaves with the same values in any order. None for a leaf that has no values."""
    if container_of(leaf):
        return None
    if operand_of(leaf) is None:
        return text_of(leaf)
    array = as_numpy(leaf)
    element = ELEMENTS[array.dtype.name]
    dtype = element.name if check_dtype or element.kind == "bits" else _widest(element.kind)
    total = sum(int(hashes.sum()) for _, hashes in _hashed_pieces(_numbers(array))) % 2**64
    return (dtype, array.size, total) if array.size else None


def _how(actual: object, expected: object) -> str:
    """Of two leaves that have one key."""
    if operand_of(actual) is None:
        return "same"
    ours, theirs = _numbers(as_numpy(actual)), _numbers(as_numpy(expected))
    if ours.shape == theirs.shape and tt.compare(ours, theirs, equal_nan=True):
        return "same"
    if ours.ndim > 1 and sorted(ours.shape) == sorted(theirs.shape):
        ours, theirs = ours.squeeze(), theirs.squeeze()
        orders = islice(_orders(_dim_keys(ours), _dim_keys(theirs)), _MOST_ORDERS)
        if any(tt.compare(ours.transpose(order), theirs, equal_nan=True) for order in orders):
            return "transposed"
    return "reordered"


def _dim_keys(array: NDArray[Any]) -> list[tuple[int, int]]:
    """For each dim, its size and a hash of which values lie at each of its indices. A transpose only moves these."""
    totals = [0] * array.ndim
    for corner, hashes in _hashed_pieces(array):
        for dim, start in enumerate(corner):
            sums = hashes.sum(tuple(other for other in range(array.ndim) if other != dim))
            weights = _mixed(np.arange(start, start + len(sums), dtype=np.uint64))
            totals[dim] += int((sums * weights).sum())
    return [(size, total % 2**64) for size, total in zip(array.shape, totals, strict=True)]


def _orders(ours: list[tuple[int, int]], theirs: list[tuple[int, int]], taken: Ints = ()) -> Iterator[Ints]:
    """The ways to put our dims in an order that gives their keys."""
    if len(taken) == len(theirs):
        yield taken
    elif sorted(ours) == sorted(theirs):
        for dim, key in enumerate(ours):
            if dim not in taken and key == theirs[len(taken)]:
                yield from _orders(ours, theirs, (*taken, dim))


def _numbers(array: NDArray[Any]) -> NDArray[Any]:
    """A dtype that is never read as numbers counts by its bits."""
    return array.view(np.uint8) if ELEMENTS[array.dtype.name].kind == "bits" else array


def _widest(kind: str) -> str:
    return {"float": "float64", "complex": "complex128"}.get(kind, "int64")


def _hashed_pieces(array: NDArray[Any]) -> Iterator[tuple[Ints, Hashes]]:
    """The corner of each piece, and a hash of each value in it, whatever its dtype."""
    array, widest = np.atleast_1d(array), _widest(ELEMENTS[array.dtype.name].kind)
    for corner, shape in pieces_of(array.shape, _PIECE):
        piece = array[tuple(slice(start, start + size) for start, size in zip(corner, shape, strict=True))]
        with np.errstate(invalid="ignore"):  # of a signalling NaN
            values = piece.astype(widest, order="C")
            if widest != "int64":  # as in the comparison, there is one zero and one NaN
                values += 0.0
                values[np.isnan(values)] = np.nan
        if widest == "complex128":
            yield corner, _mixed(_mixed(values.real.view(np.uint64)) + values.imag.view(np.uint64))
        else:
            yield corner, _mixed(values.view(np.uint64))


def _mixed(words: Hashes) -> Hashes:
    """SplitMix64's step, in which each bit of a word changes about half of the result's."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    words ^= words >> np.uint64(31)
    return words
