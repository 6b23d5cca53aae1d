"""A trial holds one case's arrays, and checks tritensor's result on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

import tritensor as tt
from tritensor._arrays.dtypes import NUMPY_DTYPES
from tritensor._layout.layout import Ints
from tritensor._optional import require
from tritensor._plan.elements import ELEMENTS
from tritensor.perf.cases import Case
from tritensor.perf.clocks import Call

# Whole numbers below this are in range for every dtype, so every library casts them alike.
_VALUES = 100


class Trial(ABC):
    """`source` is the view before its flips, and `expected` is the result, made without tritensor.

    In a comparison, `expected` is the other side.
    """

    source: Any
    expected: Any

    def __init__(self, case: Case, adopt: Any) -> None:
        """`adopt` turns a NumPy array into one of this trial's kind."""
        self.case, generator = case, np.random.default_rng(0)
        draws: dict[str, Callable[[Ints], Any]] = {
            "samples": lambda shape: generator.permutation(shape[0]) % 2 == 0,
            # With these, every step is exact and stays in range.
            "scale": lambda shape: generator.choice(np.array([0.25, 0.5, 1], np.float32), shape),
            "bias": lambda shape: generator.integers(0, 8, shape).astype(np.float32),
        }
        self.options = {name: adopt(draws[name](shape)) for name, shape in case.option_shapes.items()}
        self.broadcast_options = dict(self.options)
        if case.samples:
            self.broadcast_options["samples"] = self.options["samples"].reshape(-1, *[1] * (len(case.shape) - 1))

    def _finish(self, values: Any, flipped: Any, where: Any, on_host: Any) -> None:
        """Fills `expected`, given the source's values as float32."""
        options = self.broadcast_options
        values = where(options["samples"], flipped, values) if "samples" in options else flipped
        self.expected[...] = values * options["scale"] + options["bias"] if "scale" in options else values
        if self.case.op == "unequal":
            self._toggle((0,) * len(self.case.shape))
        # The NumPy path's, of a packed copy.
        self._fingerprint = tt.fingerprint(on_host(self.expected)) if self.case.op == "fingerprint" else None

    def ours(self) -> Call:
        function, arguments, options = self.case.call(self.source, self.expected, self.options)
        return partial(function, *arguments, **options)

    def check(self) -> bool:
        """Whether tritensor gives the right result."""
        case = self.case
        if case.op == "fingerprint":
            return self.ours()() == self._fingerprint
        if case.op == "unequal":
            return self.ours()() is False
        if case.op in ("equal", "compare"):
            return bool(self.ours()()) and self._notices_a_difference()
        result = tt.empty_like(self.expected)
        if case.op == "flip_":
            before = tt.empty_like(self.expected)
            before[...] = self.source
            result[...] = self.ours()()
            self.source[...] = before
        else:
            # Fresh memory often still holds the last right answer, which would hide a kernel that skips elements.
            self._bytes(result)[:] = ~self._bytes(self.expected)
            tt.flip(self.source, case.flips, out=result, **self.options)
        return self._same(result)

    def _notices_a_difference(self) -> bool:
        last = tuple(size - 1 for size in self.case.shape)
        self._toggle(last)
        answer = self.ours()()
        self._toggle(last)
        return (answer.mismatches, answer.first_index) == (1, last) if isinstance(answer, tt.Comparison) else not answer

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
    def plain_copy(self) -> Call: ...

    @abstractmethod
    def as_array(self, x: Any, library: Any) -> Any: ...


class HostTrial(Trial):
    def __init__(self, case: Case) -> None:
        super().__init__(case, np.asarray)
        numbers = np.random.default_rng(0).integers(0, _VALUES, case.span, np.uint8)
        if case.op != "copy":
            numbers = _exact_in_both(numbers, case)
        buffer = numbers.astype(NUMPY_DTYPES[case.dtype])
        self.source = _strided(buffer[case.offset :], case.shape, case.strides)
        self.expected = _strided(
            np.empty(np.prod(case.shape, dtype=int), NUMPY_DTYPES[case.out_dtype]), case.shape, case.out_strides
        )
        values = _strided(buffer[case.offset :].real.astype(np.float32), case.shape, case.strides)
        self._finish(values, np.flip(values, case.flips), np.where, np.asarray)

    def _bytes(self, dense: Any) -> Any:
        return dense.ravel("K").view(np.uint8)

    def _same(self, result: Any) -> bool:
        return np.array_equal(self._bytes(result), self._bytes(self.expected))

    def plain_copy(self) -> Call:
        return np.ones(self.case.traffic // 2, np.uint8).copy

    def as_array(self, x: Any, library: Any) -> Any:
        return x


class TorchTrial(Trial):
    """For a GPU, though any device that torch has will do."""

    def __init__(self, case: Case, device: str) -> None:
        torch = require("torch")
        super().__init__(case, partial(torch.tensor, device=device))
        generator = torch.Generator(device).manual_seed(0)
        numbers = torch.randint(_VALUES, (case.span,), generator=generator, dtype=torch.uint8, device=device)
        if case.op != "copy":
            numbers = _exact_in_both(numbers, case)
        dtype, out_dtype = getattr(torch, case.dtype), getattr(torch, case.out_dtype)
        self.source = numbers.to(dtype).as_strided(case.shape, case.strides, case.offset)
        self.expected = torch.empty_strided(case.shape, case.out_strides, dtype=out_dtype, device=device)
        # torch cannot flip every dtype.
        values = numbers.to(dtype).real.float().as_strided(case.shape, case.strides, case.offset)
        self._finish(values, values.flip(case.flips), torch.where, torch.Tensor.cpu)

    def _bytes(self, dense: Any) -> Any:
        return dense.as_strided((dense.numel(),), (1,)).view(require("torch").uint8)

    def _same(self, result: Any) -> bool:
        return bool(self._bytes(result).equal(self._bytes(self.expected)))

    def plain_copy(self) -> Call:
        call: Call = self.source.new_ones(self.case.traffic // 2, dtype=require("torch").uint8).clone
        return call

    def as_array(self, x: Any, library: Any) -> Any:
        return library.from_dlpack(x)


def _exact_in_both(numbers: Any, case: Case) -> Any:
    """Values that survive a cast between the two dtypes, so that the two sides are equal."""
    dtypes = case.dtype + case.out_dtype
    return numbers if case.dtype == case.out_dtype else numbers % (2 if "bool" in dtypes else 8)


def _strided(buffer: NDArray[Any], shape: tuple[int, ...], strides: tuple[int, ...]) -> NDArray[Any]:
    words = buffer.view(f"V{buffer.itemsize}")
    return as_strided(words, shape, [stride * buffer.itemsize for stride in strides]).view(buffer.dtype)
