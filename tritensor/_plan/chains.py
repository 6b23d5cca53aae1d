"""The inverse of an index, as a table of chains: for each row, the entries that name it, in their order.

The table has a link for each entry, and then one for each row, which starts its chain. A link is the next entry, or -1.
For the index `[2, 0, 2]` and 3 rows, that is `[2, -1, -1]` and then `[1, -1, 0]`. A kernel loads an entry's link
together with its values, so a row with k entries takes k + 1 trips to memory.

Where rows far outnumber entries, neighbouring rows share a chain, so that the table grows only with the entries. The
low bits of a link then tell which of those rows its entry names.
"""

from math import prod
from typing import NamedTuple

from tritensor._caches import cached
from tritensor._layout.formats import packed_strides
from tritensor._layout.layout import Ints
from tritensor._plan.elements import ELEMENTS, Element
from tritensor._plan.forms import Form
from tritensor._plan.regions import Plan, plan_of
from tritensor._plan.tasks import Link
from tritensor._plan.walk import Axis, Side, Walk

_MOST_CHAINS_AN_ENTRY = 16


class Chains(NamedTuple):
    """The shape of a table. Under `vmap` there is one for each index in a batch."""

    batch: Ints
    entries: int
    rows: int
    shared_bits: int  # 2**shared_bits rows share a chain

    @classmethod
    def of(cls, index: Ints, rows: int) -> "Chains":
        """For an index of that shape."""
        return cls(index[:-1], index[-1], rows, (rows // (_MOST_CHAINS_AN_ENTRY * max(index[-1], 1))).bit_length())

    @property
    def length(self) -> int:
        return self.entries + (self.rows - 1) // (1 << self.shared_bits) + 1

    @property
    def element(self) -> Element:
        """Of a link, and of a sorted index. No link is as large as both of these counts."""
        return ELEMENTS["int32" if self.entries + self.rows < 2**31 else "int64"]

    def table(self, device: str) -> Form:
        shape = *self.batch, self.length
        return Form(shape, packed_strides(shape, reversed(range(len(shape)))), self.element, device)

    @property
    def count(self) -> int:  # type: ignore[override]
        """The entries of the whole batch."""
        return prod(self.batch) * self.entries

    def linking(self) -> Plan:
        """It reads the sorted index and its order. One plan serves all counts up to a power of two."""
        return _linking((self.count - 1).bit_length(), self.element)


@cached
def _linking(bits: int, element: Element) -> Plan:
    keys, order = Side(element, 0, 0), Side(ELEMENTS["int64"], 0, 0)
    return plan_of(Link(element), Walk((Axis(1 << bits, 1, 1),), keys, order))
