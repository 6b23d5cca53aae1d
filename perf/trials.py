"""A trial holds one case's arrays, and gives the call that each contender makes on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

import tritensor as tt
from tritensor._arrays.dtypes import NUMPY_DTYPES
from tritensor._optional import require
from tritensor._plan.elements import ELEMENTS
from tritensor.perf.cases import Case
from tritensor.perf.clocks import Call

PEERS = ("copy", "numpy", "torch", "compile", "cupy")

# Whole numbers below this are in range for every dtype, so every library casts them alike.
_VALUES = 100


class Trial(ABC):
    """`source` is the view before its flips, and `expected` is the result, made without tritensor.

    In a comparison, `expected` is the other side.
    """

    source: Any
    expected: Any

    def __init__(self, case: Case) -> None:
        self.case = case

    def ours(self) -> Call:
        case, source, expected = self.case, self.source, self.expected
        if case.op == "copy":
            return lambda: tt.flip(source, case.flips, dtype=case.out_dtype, memory_format=case.out_format)
        view = tt.wrap(source).flipped(case.flips) if case.flips else source
        return lambda: tt.equal(view, expected)

    def peer(self, name: str) -> Call:
        if name == "copy":
            return self._plain_copy()
        if name in ("numpy", "cupy"):
            library = require(name)
            return _array_call(self.case, library, *(self._as_array(x, library) for x in (self.source, self.expected)))
        torch = require("torch")
        source, expected = (tt.wrap(x).torch() for x in (self.source, self.expected))
        function = _torch_function(self.case, torch, traced=name == "compile")
        if name == "compile":
            # Every case compiles the same code object, and after a few Dynamo would silently run it eagerly.
            torch.compiler.reset()
            function = torch.compile(function, dynamic=False, fullgraph=True)
        return (lambda: function(source)) if self.case.op == "copy" else lambda: bool(function(source, expected))

    def check(self) -> bool:
        """Whether tritensor gives the right result."""
        case = self.case
        if case.op != "copy":
            return self.ours()() is (case.op == "equal") and (case.op == "unequal" or self._notices_a_difference())
        # Fresh memory often still holds the last right answer, which would hide a kernel that skips elements.
        result = tt.empty_like(self.expected)
        self._bytes(result)[:] = ~self._bytes(self.expected)
        tt.flip(self.source, case.flips, out=result)
        return self._same(result)

    def _notices_a_difference(self) -> bool:
        last = tuple(size - 1 for size in self.case.shape)
        self._toggle(last)
        noticed = self.ours()() is False
        self._toggle(last)
        return noticed

    def _toggle(self, index: tuple[int, ...]) -> None:
        """Changes one element of `expected` by a bit that every comparison sees, or changes it back."""
        element = ELEMENTS[self.case.out_dtype]
        place, bit = (element.part.size - 1, 0x20) if element.has_nan else (0, 1)
        self._bytes(self.expected[(*index, None)])[place] ^= bit

    @abstractmethod
    def _bytes(self, dense: Any) -> Any:
        """A flat view of the bytes of a dense array, in memory order."""

    @abstractmethod
    def _same(self, result: Any) -> bool: ...

    @abstractmethod
    def _plain_copy(self) -> Call: ...

    @abstractmethod
    def _as_array(self, x: Any, library: Any) -> Any: ...


class HostTrial(Trial):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        numbers = np.random.default_rng(0).integers(0, _VALUES, case.span, np.uint8)
        if case.op != "copy":
            numbers = _exact_in_both(numbers, case)
        buffer = numbers.astype(NUMPY_DTYPES[case.dtype])
        self.source = _strided(buffer[case.offset :], case.shape, case.strides)
        self.expected = _strided(
            np.empty(np.prod(case.shape, dtype=int), NUMPY_DTYPES[case.out_dtype]), case.shape, case.out_strides
        )
        values = _strided(buffer[case.offset :].real.astype(np.float32), case.shape, case.strides)
        self.expected[...] = np.flip(values, case.flips)
        if case.op == "unequal":
            self._toggle((0,) * len(case.shape))

    def _bytes(self, dense: Any) -> Any:
        return dense.ravel("K").view(np.uint8)

    def _same(self, result: Any) -> bool:
        return np.array_equal(self._bytes(result), self._bytes(self.expected))

    def _plain_copy(self) -> Call:
        return np.ones(self.case.traffic // 2, np.uint8).copy

    def _as_array(self, x: Any, library: Any) -> Any:
        return x


class TorchTrial(Trial):
    """For a GPU, though any device that torch has will do."""

    def __init__(self, case: Case, device: str) -> None:
        super().__init__(case)
        torch = require("torch")
        generator = torch.Generator(device).manual_seed(0)
        numbers = torch.randint(_VALUES, (case.span,), generator=generator, dtype=torch.uint8, device=device)
        if case.op != "copy":
            numbers = _exact_in_both(numbers, case)
        dtype, out_dtype = getattr(torch, case.dtype), getattr(torch, case.out_dtype)
        self.source = numbers.to(dtype).as_strided(case.shape, case.strides, case.offset)
        # Flipped as bytes and cast afterwards, because torch cannot flip every dtype.
        flipped = numbers.as_strided(case.shape, case.strides, case.offset).flip(case.flips)
        self.expected = torch.empty_strided(case.shape, case.out_strides, dtype=out_dtype, device=device)
        self.expected.copy_(flipped.to(dtype))
        if case.op == "unequal":
            self._toggle((0,) * len(case.shape))

    def _bytes(self, dense: Any) -> Any:
        return dense.as_strided((dense.numel(),), (1,)).view(require("torch").uint8)

    def _same(self, result: Any) -> bool:
        return bool(self._bytes(result).equal(self._bytes(self.expected)))

    def _plain_copy(self) -> Call:
        call: Call = self.source.new_ones(self.case.traffic // 2, dtype=require("torch").uint8).clone
        return call

    def _as_array(self, x: Any, library: Any) -> Any:
        return library.from_dlpack(x)


def _exact_in_both(numbers: Any, case: Case) -> Any:
    """Values that survive a cast between the two dtypes, so that the two sides are equal."""
    dtypes = case.dtype + case.out_dtype
    return numbers if case.dtype == case.out_dtype else numbers % (2 if "bool" in dtypes else 8)


def _strided(buffer: NDArray[Any], shape: tuple[int, ...], strides: tuple[int, ...]) -> NDArray[Any]:
    words = buffer.view(f"V{buffer.itemsize}")
    return as_strided(words, shape, [stride * buffer.itemsize for stride in strides]).view(buffer.dtype)


def _array_call(case: Case, library: Any, source: Any, expected: Any) -> Call:
    """What a NumPy or CuPy user would write."""
    view = library.flip(source, case.flips)
    if case.op != "copy":
        return lambda: bool(library.array_equal(view, expected))
    return lambda: library.copyto(library.empty_like(expected), view, casting="unsafe")


def _torch_function(case: Case, torch: Any, traced: bool) -> Callable[..., Any]:
    """What a torch user would write, with no pass that the case does not need."""
    dtype, memory_format = getattr(torch, case.out_dtype), getattr(torch, case.out_format, None)
    if not isinstance(memory_format, torch.memory_format):
        memory_format = getattr(torch, f"{case.out_format}_format")

    def copy(x: Any) -> Any:
        if not case.flips:
            return x.to(dtype, memory_format=memory_format, copy=True)
        x = x.flip(case.flips).to(dtype, memory_format=memory_format)
        return x if case.out_format == "preserve" else x.contiguous(memory_format=memory_format)

    def equal(x: Any, other: Any) -> Any:
        x = x.flip(case.flips) if case.flips else x
        return (x == other).all() if traced else torch.equal(x, other)

    return copy if case.op == "copy" else equal
