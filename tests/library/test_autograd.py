import pytest
import torch
from helpers import DEVICE, QUICKLY, assert_same, each_op, mixed_layouts, operands_for, rand, values_of
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from transforms import TRANSFORMS

import triton_ops

f64 = torch.float64
SHAPES = [(2, 3), (2, 1), (3,)]


def differentiable(entry, function):
    """The op as a function of its float operands, which broadcast, and those operands."""
    operands = operands_for(entry, lambda position, dtype: rand(*SHAPES[position], dtype=dtype), f64)
    fixed, floats = (operands[:1], operands[1:]) if entry.mask == 0 else ([], operands)
    kwargs = {**entry.kwargs, **({"dtype": f64} if entry.name == "to" else {})}
    kwargs |= {"alpha": 1.5} if entry.name in ("add", "sub") else {}
    return [lambda *xs, f=f: values_of(f(*fixed, *xs, **kwargs)) for f in function], floats


each_derivative = each_op(lambda entry: entry.differentiable and not entry.mirrors)


@each_derivative
def test_against_finite_differences(entry):
    (ours,), inputs = differentiable(entry, [entry.ours])
    inputs = [x.requires_grad_() for x in inputs]
    assert gradcheck(ours, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(ours, inputs, check_fwd_over_rev=True, **QUICKLY)


@each_derivative
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_torch_func(entry, transform):
    (ours, eager), inputs = differentiable(entry, [entry.ours, entry.eager])
    assert_close(TRANSFORMS[transform](ours, tuple(inputs)), TRANSFORMS[transform](eager, tuple(inputs)))
    assert triton_ops.report().kernel_calls


def on_a_view(in_place):
    def function(x, *others, **kwargs):
        base = torch.cat([x, x * x])
        in_place(base[1:3], *others, **kwargs)
        return base

    return function


@each_op(lambda entry: entry.has_in_place)
def test_in_place_derivatives(entry):
    (ours,), inputs = differentiable(entry, [on_a_view(entry.ours_in_place)])
    inputs = [x.requires_grad_() for x in inputs]
    assert gradcheck(ours, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(ours, inputs, **QUICKLY)


@pytest.mark.parametrize("transform", ["grad", "jvp", "hessian", "functionalize"])
@pytest.mark.parametrize("name", ["mul_", "copy_"])
def test_in_place_under_torch_func(name, transform):
    inputs = rand(2, 3, dtype=f64), rand(3, dtype=f64)
    ours, eager = on_a_view(getattr(triton_ops, name)), on_a_view(getattr(torch.Tensor, name))
    assert_close(TRANSFORMS[transform](ours, inputs), TRANSFORMS[transform](eager, inputs))


def test_in_place_under_vmap():
    x, y = rand(3, 4), rand(4, 2, 3)[:, 0]
    assert_same(func.vmap(lambda a, b: triton_ops.mul_(a.clone(), b), (1, 0))(x, y), x.t() * y)
    assert_same(func.vmap(lambda a: triton_ops.add_(a.clone(), 2))(x[0]), x[0] + 2)
    with pytest.raises(RuntimeError, match="unbatched"):
        func.vmap(lambda b: triton_ops.mul_(x[:, 0], b))(y)
    with pytest.raises(RuntimeError, match="broadcast shape"):
        func.vmap(lambda a: triton_ops.mul_(a, x))(x[0].clone())


def test_vmap_does_not_mistake_the_batch_for_a_dim_of_the_same_size():
    vector = rand(3)
    with pytest.raises(RuntimeError, match="broadcast shape"):
        func.vmap(lambda single: triton_ops.mul_(single, vector))(rand(3))


def test_vmap_of_the_registered_conversion():
    assert_same(func.vmap(lambda row: torch.ops.triton_ops.to(row, f64))(x := rand(2, 3)), x.double())


def test_writes_under_torch_func_invalidate_what_autograd_saved():
    def loss(x):
        y = x.detach() + 1
        result = (x * y).sum()
        triton_ops.add_(y, 1)
        return result

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        func.grad(loss)(rand(3))


def test_vmap_promotes_by_the_rank_that_the_function_sees():
    halves, singles = rand(5, dtype=torch.bfloat16), rand(3, dtype=torch.bfloat16).double()
    assert_same(
        func.vmap(lambda s: triton_ops.mul(halves, s))(singles), torch.stack([halves * s for s in singles])
    )


def test_copy_into_a_view_keeps_the_gradient_of_the_rest():
    inputs = rand(2, 3, dtype=f64).requires_grad_(), rand(3, dtype=f64).requires_grad_()
    assert gradcheck(on_a_view(triton_ops.copy_), inputs, check_forward_ad=True, fast_mode=True)


@pytest.mark.parametrize(
    "update",
    [
        lambda y: triton_ops.mul_(y, y),
        lambda y: triton_ops.mul_(y, y[:]),
        lambda y: triton_ops.div_(y[0], y[1]),
    ],
)
def test_in_place_with_an_operand_that_shares_the_target(update):
    assert gradcheck(lambda x: update(x * 1), [rand(2, 3, dtype=f64).requires_grad_()], fast_mode=True)


def test_writes_invalidate_what_autograd_saved(path_flags):
    for write in (lambda y: triton_ops.add_(y, 1), lambda y: triton_ops.neg(rand(3), out=y)):
        x, y = rand(3).requires_grad_(), rand(3)
        loss = triton_ops.mul(x, y).sum()
        write(y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_only_what_the_gradient_needs_is_saved():
    x, y, saved = rand(3).requires_grad_(), rand(3), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t), lambda _: None):
        triton_ops.add(x, y), triton_ops.mul(x, 2), triton_ops.mul(x, y), triton_ops.mul_(x.clone(), 2)
    assert len(saved) == 1 and saved[0].data_ptr() == y.data_ptr()


def test_gradients_take_their_operands_dtype_and_device():
    def gradients(ns):
        torch.manual_seed(0)
        inputs = [x.requires_grad_() for x in (rand(4, 3, dtype=torch.bfloat16), rand(3), torch.tensor(2.0))]
        ns.mul(ns.div(inputs[0], inputs[1]), inputs[2]).sum().backward()
        return [x.grad for x in inputs]

    assert_close(gradients(triton_ops), gradients(torch))


@pytest.mark.parametrize("shape", [(), (1,), (4, 1), (1, 3, 1, 5), (2, 1, 4, 5)])
def test_gradients_of_broadcast_operands_reduce_in_our_kernels(shape):
    x, y, g = rand(*shape).requires_grad_(), rand(2, 3, 4, 5), rand(2, 3, 4, 5)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ours = torch.autograd.grad(triton_ops.mul(x, y), x, g)
    assert_close(ours, torch.autograd.grad(x * y, x, g))
    assert "_packed_sum" in {row.op for row in triton_ops.report().rows}
    assert "aten::sum" not in {event.name for event in profile.events()}


def test_conversion_derivatives():
    x = rand(3).requires_grad_()
    assert not triton_ops.to(x, torch.int32).requires_grad
    assert not triton_ops.copy_(rand(3, dtype=torch.int32), x).requires_grad
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), tangent := rand(3))
        assert_same(forward_ad.unpack_dual(triton_ops.to(dual, f64)).tangent, tangent.double())
        assert forward_ad.unpack_dual(triton_ops.to(dual, torch.int32)).tangent is None
        assert forward_ad.unpack_dual(triton_ops.clone(dual)).tangent.data_ptr() != tangent.data_ptr()


def test_tangent_has_the_precision_of_the_result():
    x, y = rand(9, dtype=torch.bfloat16), rand(9, dtype=f64)
    ours, eager = (
        func.jvp(lambda a, ns=ns: ns.add(y, a, alpha=0.1), (x,), (x,))[1] for ns in (triton_ops, torch)
    )
    assert_same(ours, x.double() * 0.1)
    assert ours.dtype == eager.dtype


@each_op()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_autocast_as_eager(entry, dtype):
    operands = mixed_layouts(entry, dtype, columns=2)
    with torch.autocast(DEVICE, torch.bfloat16):
        ours, eager = (values_of(f(*operands, **entry.kwargs)) for f in (entry.ours, entry.eager))
    assert ours.dtype == eager.dtype
    cast = [x.to(ours.dtype) if x.dtype == dtype and ours.is_floating_point() else x for x in operands]
    assert_same(ours, values_of(entry.ours(*cast, **entry.kwargs)))
