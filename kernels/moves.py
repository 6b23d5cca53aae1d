"""The kernels that move data, each over any access pattern. One program does one block."""

import triton
import triton.language as tl

from tritensor.kernels.lib.casts import cast, resolve
from tritensor.kernels.lib.items import store_items
from tritensor.kernels.naming import named
from tritensor.kernels.patterns import exchanged
from tritensor.kernels.terms import apply_terms


@triton.jit(repr=named("copy"))
def copy(
    source: tl.tensor,
    target: tl.tensor,
    extras: tl.tuple,
    blocks: tl.tensor,
    geometry: tl.tuple,
    origins: tl.tuple,
    PATTERN: tl.constexpr,
    CONFIG: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    NATIVE_FLOAT8: tl.constexpr,
    TASK: tl.constexpr,
) -> None:
    """Loads a block, casts it with any scale and bias, and stores it. The two sides do not overlap."""
    block = tl.program_id(0).to(blocks.dtype)
    pieces, ready = PATTERN(block, source, target, origins, geometry, CONFIG, SOURCE, TARGET, ()), ()
    for k in tl.static_range(len(pieces)):
        bits, pointers, inside, tracks = pieces[k]
        bits = resolve(bits, SOURCE)
        if TASK.work is None:
            bits = cast(bits, SOURCE, TARGET, NATIVE_FLOAT8)
        else:
            bits = apply_terms(bits, extras, tracks, SOURCE, TARGET, NATIVE_FLOAT8, TASK)
        if TASK.wanted is not None:
            inside &= _wanted(extras, tracks, TASK)
        ready += ((pointers, resolve(bits, TARGET), inside),)
    # Only now, because the compiler will not move a term's load ahead of a store.
    for k in tl.static_range(len(ready)):
        store_items(ready[k][0], ready[k][1], ready[k][2], TARGET)


@triton.jit(repr=named("samples"))
def samples(
    source: tl.tensor,
    target: tl.tensor,
    extras: tl.tuple,
    rest: tl.tuple,
    blocks: tl.tensor,
    geometry: tl.tuple,
    origins: tl.tuple,
    PATTERN: tl.constexpr,
    CONFIG: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    NATIVE_FLOAT8: tl.constexpr,
    TASK: tl.constexpr,
    REST_PATTERN: tl.constexpr,
    REST_CONFIG: tl.constexpr,
    REST_SOURCE: tl.constexpr,
    REST_TARGET: tl.constexpr,
    REST_TASK: tl.constexpr,
) -> None:
    """Two copies in one launch: the flipped samples, and the rest, which may need another pattern."""
    _copy_if_wanted(
        (source, target, blocks, geometry, origins), extras, PATTERN, CONFIG, SOURCE, TARGET, NATIVE_FLOAT8, TASK
    )
    _copy_if_wanted(rest, extras, REST_PATTERN, REST_CONFIG, REST_SOURCE, REST_TARGET, NATIVE_FLOAT8, REST_TASK)


@triton.jit(repr=named("swap"))
def swap(
    source: tl.tensor,
    target: tl.tensor,
    extras: tl.tuple,
    blocks: tl.tensor,
    geometry: tl.tuple,
    origins: tl.tuple,
    PATTERN: tl.constexpr,
    CONFIG: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    NATIVE_FLOAT8: tl.constexpr,
    TASK: tl.constexpr,
) -> None:
    """Exchanges a block of one side with its mirror image in the other.

    The pattern runs once each way over the same pairs of items, so no other program touches them.
    """
    block = tl.program_id(0).to(blocks.dtype)
    pieces = PATTERN(block, source, target, origins, geometry, CONFIG, SOURCE, TARGET, ())
    pieces += PATTERN(block, target, source, origins, geometry, exchanged(CONFIG), TARGET, SOURCE, ())
    # The thread that stores to an address need not be the one that loads from it.
    tl.debug_barrier()
    for k in tl.static_range(len(pieces)):
        store_items(pieces[k][1], pieces[k][0], pieces[k][2], TARGET)


@triton.jit
def _copy_if_wanted(
    arguments: tl.tuple,
    extras: tl.tuple,
    PATTERN: tl.constexpr,
    CONFIG: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    NATIVE_FLOAT8: tl.constexpr,
    TASK: tl.constexpr,
) -> None:
    source, target, blocks, geometry, origins = arguments
    block = tl.program_id(0).to(blocks.dtype)
    if block < blocks:
        # Only the tracks are used here, so the compiler drops the pattern's loads.
        pieces = PATTERN(block, source, target, origins, geometry, CONFIG, SOURCE, TARGET, ())
        found = tl.zeros([1], tl.uint32)
        for k in tl.static_range(len(pieces)):
            found |= _wanted(extras, pieces[k][3], TASK).to(tl.uint32)
        if tl.reduce_or(tl.ravel(found), 0) != 0:
            copy(
                source, target, extras, blocks, geometry, origins, PATTERN, CONFIG, SOURCE, TARGET, NATIVE_FLOAT8, TASK
            )


@triton.jit
def _wanted(extras: tl.tuple, tracks: tl.tuple, TASK: tl.constexpr) -> tl.tensor:
    choice = tl.load(extras[len(extras) - 1] + tracks[len(tracks) - 1])
    return choice != 0 if TASK.wanted else choice == 0
