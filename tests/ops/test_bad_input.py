"""Each mistake raises the documented error, names the value, and changes nothing."""

import numpy as np
import pytest
import torch

import tritensor as tt


class Subclass(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *arguments, **keywords):
        raise NotImplementedError


def read_only(array):
    array.flags.writeable = False
    return array


ONES = np.ones((2, 3), np.float32)

MISTAKES = [
    (lambda x: tt.flip(x, 2), IndexError, "dim 2"),
    (lambda x: tt.flip(x, [0, -3], out=x), IndexError, "dim -3"),
    (lambda x: tt.flip(x[0, 0], 1), IndexError, "dim 1"),
    (lambda x: tt.flip(x, 1.0), TypeError, "1.0"),
    (lambda x: tt.flip(x, [True]), TypeError, "True"),
    (lambda x: tt.flip(x, None), TypeError, "None"),
    (lambda x: tt.flip(x, "0"), TypeError, "'0'"),
    (lambda x: tt.copy(x, dtype="float33"), TypeError, "float33"),
    (lambda x: tt.copy(x, dtype=torch.complex32), TypeError, "complex32"),
    (lambda x: tt.copy(x, dtype=object), TypeError, "object"),
    (lambda x: tt.copy(x, dtype=[]), TypeError, r"\[\]"),
    (lambda x: tt.copy(x, memory_format="fortran"), ValueError, "fortran"),
    (lambda x: tt.copy(x, memory_format="channels_last"), ValueError, "rank 4"),
    (lambda x: tt.contiguous(x, "channels_last_3d"), ValueError, "rank 5"),
    (lambda x: tt.contiguous(x, "preserve"), ValueError, "preserve"),
    (lambda x: tt.empty((2,), memory_format="preserve"), ValueError, "preserve"),
    (lambda x: tt.empty((2, -1)), ValueError, "-1"),
    (lambda x: tt.empty((1,) * 65), ValueError, "65"),
    (lambda x: tt.empty((2**40, 2**40)), ValueError, "1099511627776"),
    (lambda x: tt.empty(2, device="tpu"), ValueError, "tpu"),
    (lambda x: tt.empty(2, device="cuda:99"), ValueError, "cuda:99"),
    (lambda x: tt.copy([1, 2]), TypeError, "list"),
    (lambda x: tt.copy(np.ma.masked_array(ONES)), TypeError, "MaskedArray"),
    (lambda x: tt.copy(np.array(["a"])), TypeError, "U1"),
    (lambda x: tt.copy(np.array([None])), TypeError, "'O'"),
    (lambda x: tt.copy(torch.eye(2).to_sparse()), TypeError, "sparse"),
    (lambda x: tt.copy(torch.eye(2).to_sparse_csr()), TypeError, "sparse"),
    (lambda x: tt.copy(torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])), TypeError, "nested"),
    (lambda x: tt.copy(torch.ones(2).to_mkldnn()), TypeError, "mkldnn"),
    (lambda x: tt.copy(x, memory_format=[]), ValueError, r"\[\]"),
    (lambda x: tt.copy(torch.Tensor._make_subclass(Subclass, torch.ones(2))), TypeError, "Subclass"),
    (lambda x: tt.wrap(torch.ones(2, device="meta")), ValueError, "meta"),
    (lambda x: torch.func.vmap(tt.wrap)(torch.ones(2, 2)), ValueError, "torch.func"),
    (lambda x: tt.copy(ONES, out=torch.ones(2, 3, requires_grad=True)), ValueError, "autograd"),
    (lambda x: tt.copy(ONES, out=x, dtype="int32"), ValueError, "int32"),
    (lambda x: tt.copy(ONES.T, out=x.mT, memory_format="contiguous"), ValueError, "'contiguous' contradicts"),
    (lambda x: tt.copy(ONES.T, out=x), ValueError, r"\(3, 2\)"),
    (lambda x: tt.copy(ONES[None], out=x), ValueError, r"\(1, 2, 3\)"),
    (lambda x: tt.copy(ONES, out=x[0].expand(2, 3)), ValueError, "overlaps itself"),
    (lambda x: tt.copy(ONES, out=x.as_strided((2, 3), (2, 1))), ValueError, "overlaps itself"),
    (lambda x: tt.copy(x, out=read_only(ONES.copy())), ValueError, "read-only"),
    (lambda x: tt.copy(x, out=[0]), TypeError, "list"),
    (lambda x: tt.equal(x, 1.0), TypeError, "float"),
    (lambda x: tt.equal(x, x, out=np.zeros(1, bool)), ValueError, r"\(1,\)"),
    (lambda x: tt.equal(x, x, out=np.zeros((), int)), TypeError, "int64"),
    (lambda x: tt.equal(x, x, out=read_only(np.zeros((), bool))), ValueError, "read-only"),
    (lambda x: tt.wrap("text"), TypeError, "str"),
    (lambda x: tt.wrap(np.ones(2, ">f4")), ValueError, "byte order"),
    (lambda x: tt.wrap(np.zeros(3, "u1,f4")["f1"]), ValueError, r"\(5,\)"),
    (lambda x: tt.wrap(torch.ones(2, dtype=torch.cfloat).conj()), ValueError, "resolve_conj"),
    (lambda x: tt.wrap(torch.ones(2, dtype=torch.cfloat).conj().imag), ValueError, "resolve_neg"),
    (lambda x: tt.wrap(torch.ones(2, requires_grad=True)), ValueError, "autograd"),
    (lambda x: tt.Tensor([1]), TypeError, "tt.wrap"),
    (lambda x: x.as_strided_((7,), (1,)), ValueError, "0 to 6"),
    (lambda x: x.as_strided_((0,), (1,), -1), ValueError, "-1"),
    (lambda x: x.as_strided_((1,), (2**63,)), ValueError, "64 bits"),
    (lambda x: x.as_strided_((2**40, 2**40), (0, 0)), ValueError, "elements"),
    (lambda x: x.as_strided_((-1,), (1,)), ValueError, "-1"),
    (lambda x: x.as_strided_((2.0,), (1,)), TypeError, "2.0"),
    (lambda x: x.as_strided_((1,) * 65, (1,) * 65), ValueError, "65"),
    (lambda x: x.resize_(-2), ValueError, "-2"),
    (lambda x: x.resize_(6, memory_format="preserve"), ValueError, "preserve"),
    (lambda x: x.resize_(6, memory_format="channels_last"), ValueError, "rank 4"),
    (lambda x: x.resize_as_((2, 3)), TypeError, "tuple"),
    (lambda x: x[2], IndexError, "index 2"),
    (lambda x: x[0, 0, 0], IndexError, "3 dims"),
    (lambda x: x[..., ...], IndexError, "more than one"),
    (lambda x: x[::0], ValueError, "zero"),
    (lambda x: x[1.5:], TypeError, "1.5"),
    (lambda x: x[[0]], TypeError, r"\[0\]"),
    (lambda x: x[True], TypeError, "True"),
    (lambda x: x[torch.tensor([0])], TypeError, "tensor"),
    (lambda x: x.permute(0), ValueError, r"\(0,\)"),
    (lambda x: x.permute(0, 0), ValueError, "more than once"),
    (lambda x: x.transpose(0, 2), IndexError, "dim 2"),
    (lambda x: x[0].mT, ValueError, r"\(3,\)"),
    (lambda x: x.narrow(1, 4, 0), IndexError, "start 4"),
    (lambda x: x.narrow(1, 2, 2), ValueError, "length 2"),
    (lambda x: x.expand(4, 3), ValueError, r"\(4, 3\)"),
    (lambda x: x.expand(-1, 2, 3), ValueError, "-1"),
    (lambda x: x.view(4), ValueError, r"\(4,\)"),
    (lambda x: x.view(-1, -1), ValueError, "-1"),
    (lambda x: x.view(1.5), TypeError, "1.5"),
    (lambda x: x.mT.view(6), ValueError, "reshape"),
    (lambda x: x.view("int64"), ValueError, "multiples of 2"),
    (lambda x: x.mT.view("uint8"), ValueError, r"\(1, 3\)"),
    (lambda x: x.unsqueeze(3), IndexError, "dim 3"),
    (lambda x: x.view((1,) * 63 + (6,)).unsqueeze(0), ValueError, "65"),
    (lambda x: x.to("float33"), TypeError, "float33"),
    (lambda x: x.to("gpu"), ValueError, "gpu"),
    (lambda x: x.to("int8", dtype="int16"), TypeError, "one dtype"),
    (lambda x: x.copy_(1j), TypeError, "complex128"),
    (lambda x: x.view("uint8").copy_(300), ValueError, "300"),
    (lambda x: x.item(), ValueError, "6"),
    (lambda x: len(x[0, 0]), TypeError, "0-d"),
    (lambda x: x == x, TypeError, "tt.equal"),
    (lambda x: np.ones(3) == x, TypeError, "tt.equal"),
    (lambda x: x.flip(0, dims=1), TypeError, "twice"),
    (lambda x: x != x, TypeError, "tt.equal"),
    (lambda x: bool(x), TypeError, "item"),
    (lambda x: tt.explain(np.flip, x), TypeError, "tt.flip"),
    (lambda x: tt.explain(tt.copy, x, target="sm_1"), ValueError, "sm_1"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES)
def test_mistake(mistake, error, message):
    x = tt.wrap(np.arange(6, dtype=np.float32).reshape(2, 3))
    before = repr(x), x.tolist()
    with pytest.raises(error, match=message):
        mistake(x)
    assert (repr(x), x.tolist()) == before


@pytest.mark.parametrize("use", [tt.copy, tt.wrap, lambda x: tt.equal(x, x), lambda x: tt.copy(x.new_ones(4), out=x)])
def test_a_tensor_whose_storage_was_freed(path, use):
    x = torch.ones(4, device=path.device)
    x.untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="needs 16 bytes"):
        use(x)
