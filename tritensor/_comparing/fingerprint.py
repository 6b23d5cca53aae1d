"""`fingerprint`."""

import numpy as np

from tritensor._arrays import kinds
from tritensor._arrays.untraced import untraced
from tritensor._comparing.states import container_of, leaves_of
from tritensor._comparing.summaries import VERSION, as_text, summarise
from tritensor._layout.arguments import as_int


@untraced
def fingerprint(x: object, *, version: int = 1) -> str:
    """A short string that depends on the dtypes, shapes, bits and order of an array or a state, and on nothing else.

    It finds accidents, and is no cryptographic hash. On a DTensor it is a collective.

    >>> import numpy as np, tritensor as tt
    >>> tt.fingerprint(np.arange(10, dtype=np.int32))
    'tt1:3eba99569c267eadb53a010017232f4f'
    """
    if as_int(version, "version") != VERSION:
        raise ValueError(f"fingerprint version {version} is unknown; use {VERSION}, or upgrade tritensor")
    nested = bool(container_of(x))
    if not (nested or kinds.is_array(x) or isinstance(x, np.generic)):
        raise TypeError(f"cannot fingerprint a {type(x).__name__}; pass an array, or a state such as .state_dict()")
    leaves = leaves_of(x)
    if any(map(kinds.is_dtensor, leaves.values())):
        from tritensor._comparing import collectives

        return as_text(collectives.whole_summaries(leaves), nested)
    return as_text(summarise(leaves), nested)
