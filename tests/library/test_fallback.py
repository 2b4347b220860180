import pytest
import torch
from expecttest import assert_expected_inline
from helpers import DEVICE, assert_same, rand, run_python

import triton_ops
from triton_ops import flags


def complex_tensor():
    return torch.randn(4, dtype=torch.complex64, device=DEVICE)


UNCOVERED = {
    "dtype complex64": lambda ns: ns.mul(complex_tensor().conj(), 2),
    "dtype complex128": lambda ns: ns.add(rand(4), 1j),
    "dtype float8_e4m3fn": lambda ns: (
        (torch.Tensor if ns is torch else ns).to(rand(4), torch.float8_e4m3fn).float()
    ),
    "dtype uint16": lambda ns: ns.clone(rand(4).abs().to(torch.uint16)),
    "not a strided tensor": lambda ns: ns.mul(rand(2, 2).to_sparse(), 2),
    "dtype uint8": lambda ns: (torch.nn.functional if ns is torch else ns).interpolate(
        rand(1, 3, 4, 4, dtype=torch.uint8), scale_factor=2
    ),
    "no CPU or CUDA tensor": lambda ns: ns.div(3, 2),
}


@pytest.mark.parametrize("why", UNCOVERED)
def test_fallbacks_are_counted_or_refused(why):
    def result(ns):
        torch.manual_seed(0)
        return UNCOVERED[why](ns)

    with flags.override(allow_fallback=True):
        assert_same(result(triton_ops), result(torch))
    report = triton_ops.report()
    assert [(row.where, row.why, row.calls) for row in report.rows] == [("aten", why, 1)]
    assert (report.fallbacks, report.kernel_calls) == (1, 0)
    with pytest.raises(triton_ops.FallbackError, match=why):
        result(triton_ops)


def test_fallbacks_write_differentiate_and_compile():
    a, b = complex_tensor().requires_grad_(), complex_tensor()

    def loss(mul, mul_):
        return mul_(mul(a, b), b).abs().sum()

    expected = torch.autograd.grad(loss(torch.mul, torch.Tensor.mul_), a)
    with flags.override(allow_fallback=True):
        for function in (loss, torch.compile(loss, backend="aot_eager", fullgraph=True)):
            torch.testing.assert_close(
                torch.autograd.grad(function(triton_ops.mul, triton_ops.mul_), a), expected
            )
        assert_same(triton_ops.neg(b, out=torch.empty_like(b)), -b)


def test_fallbacks_under_vmap_keep_imaginary_parts():
    real, batch = rand(3), complex_tensor()
    with flags.override(allow_fallback=True):
        assert_same(torch.vmap(lambda z: triton_ops.mul(real, z))(batch), real * batch[:, None])
        assert_same(torch.vmap(lambda z: triton_ops.add_(z, 1))(batch.clone()), batch + 1)


def test_fallbacks_under_vmap_have_eagers_dtypes():
    z, whole = complex_tensor().view(2, 2), torch.arange(4, device=DEVICE)
    with flags.override(allow_fallback=True):
        assert_same(torch.vmap(triton_ops.abs)(z), z.abs())
        assert_same(torch.vmap(triton_ops.vector_norm)(z), torch.linalg.vector_norm(z, dim=1))
        assert_same(torch.vmap(lambda x: triton_ops.mul(x, 1j))(whole), whole * 1j)


def test_vmap_takes_dtypes_that_do_not_promote():
    mask, (a, b) = rand(4) > 0, rand(2, 3, 4).to(torch.float8_e4m3fn)
    with flags.override(allow_fallback=True):
        found = torch.vmap(triton_ops.where, (None, 0, 0))(mask, a, b)
        sums = torch.vmap(triton_ops.add, (0, None))(a[:, 0], b[0].float())
        copied = torch.vmap(triton_ops.copy_, (0, None))(a.clone(), mask)
    assert found.dtype == copied.dtype == a.dtype
    assert_same(sums, a[:, :1].float() + b[0].float())
    assert_same(copied.float(), mask.float().expand(3, 4))
    assert_same(found.float(), torch.where(mask, a.float(), b.float()))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_nested_tensors_and_sparse_gradients_fall_back():
    nested, weight = torch.nested.nested_tensor([rand(2), rand(3)]), rand(4, 2).requires_grad_()
    with flags.override(allow_fallback=True):
        assert_same(triton_ops.mul(nested, 2).unbind(), (nested * 2).unbind())
        rows = torch.tensor([1, 1], device=DEVICE)
        torch.nn.functional.embedding(rows, triton_ops.div(weight, 2), sparse=True).sum().backward()
    assert weight.grad.to_dense()[:, 0].tolist() == [0, 1, 0, 0]


@pytest.mark.gpu
def test_transfers_fall_back():
    x = torch.randn(5, requires_grad=True)
    with flags.override(allow_fallback=True):
        assert_same(triton_ops.copy_(rand(5), x.detach()).cpu(), x.detach())
        triton_ops.copy_(rand(5), x).sum().backward()
    assert x.grad.tolist() == [1] * 5 and triton_ops.report().fallbacks == 2


ON_THE_CPU = """
import pytest, torch, triton_ops
x = torch.ones(3, 4).t().requires_grad_()
triton_ops.mul(x, x).sum().backward()
assert (x.grad == 2).all() and triton_ops.neg(x).stride() == (1, 4)
triton_ops.flags.use_stride_compute_kernel = False
assert triton_ops.neg(x).is_contiguous()
y = torch.ones(2, 2)
for bad in (lambda: triton_ops.cumsum(y, out=y), lambda: triton_ops.cumsum(y.view(4)[1:], out=y.view(4)[:-1])):
    pytest.raises(RuntimeError, bad)
assert y.tolist() == [[1, 1], [1, 1]]
assert not torch.cuda.is_initialized()
print(triton_ops.report())
"""


def test_cpu_tensors_without_the_interpreter():
    done = run_python("-c", ON_THE_CPU, TRITON_INTERPRET=None)
    assert done.returncode == 0, done.stderr
    assert_expected_inline(
        done.stdout,
        """\
Our kernels: 0 calls, 0 B (0%). Left to aten: 5 calls, 624 B.

op   where  calls  bytes  why
mul  aten       3  432 B  CPU tensors without TRITON_INTERPRET=1
neg  aten       2  192 B  CPU tensors without TRITON_INTERPRET=1
""",
    )


def test_report_resets():
    triton_ops.neg(rand(2))
    assert triton_ops.report(reset=True).kernel_calls == 1
    assert str(triton_ops.report()) == "no triton_ops calls"
    triton_ops.neg(rand(2))
    assert triton_ops.report().kernel_calls == 1
