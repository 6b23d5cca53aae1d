"""A state is a nest of mappings, lists and tuples. Its leaves are arrays and plain values."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from typing import Any

import numpy as np

from tritensor._arrays import kinds

Plain = bool | int | float | complex | str | bytes | None


def leaves_of(state: Any) -> dict[str, Any]:
    """By name. A NumPy scalar comes as a 0-d array, and a state that is one leaf has the name ""."""
    return as_leaves(ends_of(state))


def as_leaves(ends: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _as_leaf(name, value) for name, value in ends.items()}


def ends_of(state: Any) -> dict[str, Any]:
    """Whatever is no nest, by name, and not yet checked."""
    found: dict[str, Any] = {}
    # No recursion, so that depth has no limit. Keyed by identity, which finds a nest inside itself.
    open_nests: dict[int, tuple[Any, Iterator[tuple[str, Any]]]] = {0: (None, iter([("", state)]))}
    while open_nests:
        name, value = next(next(reversed(open_nests.values()))[1], (None, None))
        if name is None:
            open_nests.popitem()
        elif is_nest(value):
            if id(value) in open_nests:
                raise ValueError(f"the state contains itself at {name!r}; take that entry out")
            open_nests[id(value)] = value, _children(f"{name}." if len(open_nests) > 1 else "", value)
        elif name in found:
            raise ValueError(f"two leaves are named {name!r}; rename a key of one")
        else:
            found[name] = value
    return found


def is_nest(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple)


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Says which leaf an error is about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if not name:
            raise
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"leaf {name!r}: {error}") from None


def _children(prefix: str, nest: Any) -> Iterator[tuple[str, Any]]:
    for key, value in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
        # The text of any other key may hold an address, or a whole tensor.
        if not isinstance(key, Plain | np.generic | tuple | Enum):
            raise TypeError(
                f"a key in {prefix[:-1] or 'the state'!r} is a {type(key).__name__}; use strings or numbers"
            )
        yield prefix + str(key), value


def _as_leaf(name: str, value: Any) -> Any:
    if isinstance(value, np.generic) and not isinstance(value, str | bytes):
        return np.asarray(value)
    if isinstance(value, Plain) or kinds.is_array(value):
        return value
    cure = "a state holds mappings, lists, tuples, arrays, numbers, strings, bytes and None"
    if hasattr(value, "state_dict"):
        cure = "pass its .state_dict()"
    raise TypeError(f"{f'leaf {name!r}' if name else 'the state'} is a {type(value).__name__}; {cure}")
