"""The kernel of `sum_rows`. Each lane follows its own row's chain, adds up what it finds, and stores once."""

import triton
import triton.language as tl

from tritensor.kernels.lib.casts import decode, encode, resolve, value_type
from tritensor.kernels.lib.items import Fence, advance, store_items


@triton.jit
def sum_rows(
    block: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    extras: tl.tuple,
    slot: tl.tuple,
    PATTERN: tl.constexpr,
    CONFIG: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    NATIVE_FLOAT8: tl.constexpr,
    TASK: tl.constexpr,
) -> None:
    """`_plan/chains.py` describes the table. A block takes as many turns as its longest chain has entries."""
    WORK: tl.constexpr = TASK.work
    LINK: tl.constexpr = TASK.link
    WEIGHT: tl.constexpr = TASK.weight
    UNIT: tl.constexpr = CONFIG.source_unit
    entries, shift = slot.per_sample.windows[0].extent, slot.per_sample.shifts[0]
    # A dry run, whose loads the compiler drops, tells where each lane's sums belong.
    nothing = Fence(tl.full([], False, tl.int1), ())
    pieces = PATTERN(block, source, target, slot.origins, slot.geometry, CONFIG, SOURCE, TARGET, nothing)
    _, _, inside, tracks = pieces[0]
    links, row, shared_bits = extras[0] + tracks[0], tracks[len(tracks) - 1], extras[1].to(value_type(LINK))
    link = _load_links(links + entries + (row >> shared_bits), inside, LINK)

    sums = ()
    for k in tl.static_range(len(pieces)):
        sums += (tl.zeros(pieces[k][0].shape, value_type(WORK)),)
    while tl.max(tl.ravel(link), 0) >= 0:
        entry = (link >> shared_bits).to(tl.int64)
        is_ours = (link >= 0) & (((link ^ row) & ((1 << shared_bits) - 1)) == 0)
        link = _load_links(links + entry, link >= 0, LINK)
        if WEIGHT is not None:
            offset = tracks[1] + (entry * shift.steps[1][0] if len(shift.steps[1]) > 0 else 0)
            weights, wanted = tl.broadcast(extras[2] + offset, is_ours)
            weight = decode(resolve(tl.load(weights, wanted, other=0), WEIGHT), WEIGHT, NATIVE_FLOAT8)
        start = shifted_by_rows(source, entry, shift, SOURCE, UNIT)
        loaded = PATTERN(block, start, target, slot.origins, slot.geometry, CONFIG, SOURCE, TARGET, Fence(is_ours, ()))

        # A lane with no entry adds zero times zero, which changes no sum that began at zero.
        added = ()
        for k in tl.static_range(len(pieces)):
            value = decode(resolve(loaded[k][0], SOURCE), SOURCE, NATIVE_FLOAT8).to(value_type(WORK))
            if WEIGHT is not None:
                value *= weight.to(value.dtype)
            added += (sums[k] + value,)
        sums = added

    for k in tl.static_range(len(pieces)):
        _, pointers, mask, _ = pieces[k]
        store_items(pointers, resolve(encode(sums[k], TARGET, NATIVE_FLOAT8), TARGET), mask, TARGET)


@triton.jit
def shifted_by_rows(
    source: tl.tensor, rows: tl.tensor, shift: tl.tuple, SOURCE: tl.constexpr, UNIT: tl.constexpr
) -> tl.tensor:
    """A flat tensor with each lane's pointer. Rows at stride 0 need none."""
    if len(shift.source) > 0:
        source = advance(source, tl.reshape(rows, [rows.numel]) * shift.source[0].to(tl.int64), SOURCE, UNIT)
    return source


@triton.jit
def _load_links(pointers: tl.tensor, mask: tl.tensor, LINK: tl.constexpr) -> tl.tensor:
    pointers, mask = tl.broadcast(pointers.to(tl.pointer_type(value_type(LINK))), mask)
    return tl.load(pointers, mask, other=-1)
