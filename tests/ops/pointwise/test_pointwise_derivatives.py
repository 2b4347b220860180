"""Every pointwise op's derivatives against eager's, and the kernel that runs their formulas."""

import math

import pytest
import torch
from helpers import DEVICE, assert_same, each_pointwise, rand, tensor
from special_values import combinations
from torch import func
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import triton_ops

f64, f32, bf16 = torch.float64, torch.float32, torch.bfloat16

STAND_INS = {  # eager lacks some of these ops' derivatives
    "floor_divide": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "remainder": lambda a, b: torch.remainder(torch.as_tensor(a, dtype=f64, device=DEVICE), b),
    "hardsigmoid": lambda x: torch.nn.functional.hardtanh(x, -3, 3) / 6 + 0.5,
    "heaviside": lambda x, values: torch.where(x == 0, values, (x > 0) + 0 * x),
}
each_differentiable = each_pointwise(lambda entry: entry.differentiable and entry.name != "to")


def points(dtype):
    """With the kinks and the ties."""
    return tensor(
        [False, True] if dtype == torch.bool else [0.3, -0.7, 0, 1, -1, 1.6, -3, 3, 25, -4.5], dtype
    )


def smooth_points(dtype):
    return tensor([False, True]) if dtype == torch.bool else rand(6, dtype=dtype) * 1.5


def function_of_floats(entry, function, operands):
    def of_floats(*floats):
        rest = iter(floats)
        return function(*(next(rest) if is_float(x) else x for x in operands), **entry.kwargs)

    return of_floats, tuple(filter(is_float, operands))


def is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def both(entry, operands):
    eager = STAND_INS.get(entry.name, entry.eager)
    ours, floats = function_of_floats(entry, entry.ours, operands)
    return ours, function_of_floats(entry, eager, operands)[0], floats


def whole(entry, operands):
    """So that no sum hides one element's gradient behind another's NaN."""
    shape = torch.broadcast_shapes(*(x.shape for x in operands))
    return [x if i == entry.single else x.expand(shape).clone() for i, x in enumerate(operands)]


def gradients(function, inputs, g, **options):
    leaves = [x.detach().requires_grad_() for x in inputs]
    return leaves, torch.autograd.grad(function(*leaves), leaves, g, **options)


@each_differentiable
def test_gradients(entry):
    given = whole(entry, combinations(entry, points, f64))
    choices = [(), *(places for places in entry.numbers if len(places) < entry.operands - (entry.mask == 0))]
    for places in choices:
        operands = [0.5 * i + 1.2 if i in places else x for i, x in enumerate(given)]
        ours, eager, inputs = both(entry, operands)
        g = rand(*eager(*inputs).shape, dtype=f64)
        assert_close(gradients(ours, inputs, g)[1], gradients(eager, inputs, g)[1], equal_nan=True)


@each_differentiable
def test_tangents_and_second_derivatives(entry):
    ours, eager, inputs = both(entry, whole(entry, combinations(entry, smooth_points, f64)))
    directions = tuple(rand(*x.shape, dtype=f64) for x in inputs)
    defined = eager(*inputs).isfinite()
    g = rand(*defined.shape, dtype=f64)

    def derivatives(function):
        leaves, first = gradients(function, inputs, g.requires_grad_(), create_graph=True)
        total = sum((x * direction).sum() for x, direction in zip(first, directions)) + 0 * g.sum()
        second = torch.autograd.grad(total, [g, *leaves], materialize_grads=True)
        tangent = func.jvp(function, inputs, directions)[1]
        return [x[defined] if x.ndim else x for x in (*second, tangent)]

    assert defined.any()
    assert_close(derivatives(ours), derivatives(eager))


@each_pointwise(lambda entry: entry.differentiable and entry.has_in_place)
def test_gradients_in_place(entry):
    operands = whole(entry, combinations(entry, points, f64))
    new, inputs = function_of_floats(entry, entry.ours, operands)
    in_place, _ = function_of_floats(
        entry, lambda x, *rest, **kw: entry.ours_in_place(x * 1, *rest, **kw), operands
    )
    g = rand(*operands[0].shape, dtype=f64)
    assert_close(gradients(in_place, inputs, g)[1], gradients(new, inputs, g)[1], equal_nan=True)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        self.names += [] if op.is_view else [op.name()]
        return op(*args, **kwargs or {})


@each_pointwise(lambda entry: entry.differentiable and entry.operands == 1 and entry.name != "to")
def test_a_half_gradient_is_one_kernel_that_rounds_once(entry):
    x, g = rand(2, 1 << 18 if DEVICE == "cuda" else 4096, dtype=bf16)
    x.requires_grad_()
    result = entry.ours(x, **entry.kwargs)
    with Calls() as calls:
        (ours,) = torch.autograd.grad(result, x, g)
    assert len(calls.names) <= 1

    def eager(dtype):
        return gradients(lambda x: entry.eager(x, **entry.kwargs), [x.to(dtype)], g.to(dtype))[1][0].double()

    def error(gradient):
        return (gradient - eager(f64)).nan_to_num(0, 0, 0).abs().mean()

    assert error(ours.double()) <= 1.01 * error(eager(bf16))


@pytest.mark.parametrize("name", ["relu_", "leaky_relu_", "sqrt_"])
def test_in_place_ops_whose_result_tells_the_derivative_save_no_copy(name):
    x, saved = rand(5).requires_grad_() * 1, []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        getattr(triton_ops, name)(x)
    assert [each.data_ptr() for each in saved] == [x.data_ptr()]


def test_a_negative_slope_in_place_has_no_derivative():
    with pytest.raises(RuntimeError, match="out-of-place"):
        triton_ops.leaky_relu_(rand(5).requires_grad_() * 1, -0.5).sum().backward()


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("leaky_relu", {"negative_slope": -0.3}),
        ("elu", {"alpha": 0.7, "scale": 1.3, "input_scale": 0.6}),
        ("softplus", {"beta": 0.3, "threshold": 0.4}),
        ("hardtanh", {"min_val": -0.7, "max_val": 1.6}),
        ("clamp", {"min": 0.3}),
        ("clamp", {"max": tensor([1.0], f64)}),
        *(("pow", {"exponent": exponent}) for exponent in (0, 1, 2, 3, 0.5, -1)),
    ],
)
def test_params_reach_the_derivative(name, params):
    ours, eager = (
        gradients(lambda x, ns=ns: getattr(ns, name)(x, **params), [points(f64)], points(f64) + 0.1)[1]
        for ns in (torch.ops.triton_ops, torch.ops.aten)
    )
    assert_close(ours, eager, rtol=1e-13, atol=0, equal_nan=True)


@pytest.mark.parametrize("bound", ["min", "max"])
def test_gradients_of_clamp_with_one_bound(bound):
    values = torch.cat([points(f64), tensor([math.nan], f64)])
    inputs, g = torch.meshgrid(values, values, indexing="ij"), rand(11, 11, dtype=f64)
    ours, eager = (
        gradients(lambda x, b, ns=ns: ns.clamp(x, **{bound: b}), inputs, g)[1] for ns in (triton_ops, torch)
    )
    assert_same(ours, eager)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_half_meets_its_bound_as_in_eager(create_graph):
    x = tensor([0.1, 0.3, 0.2, 0.5], bf16)
    g = torch.ones_like(x).requires_grad_()
    ours, eager = (
        gradients(lambda x, ns=ns: ns.clamp(x, 0.1, 0.3), [x], g, create_graph=create_graph)[1]
        for ns in (triton_ops, torch)
    )
    assert_same(ours, eager)


def test_gradients_stay_finite_far_out():
    x = tensor([-1e30, -200, 200, 1e30], f32)
    for name in ("gelu", "silu", "mish", "softplus", "elu", "sigmoid", "tanh"):
        assert gradients(getattr(triton_ops, name), [x], torch.ones_like(x))[1][0].isfinite().all(), name


def test_a_changing_number_makes_no_new_plan(fresh_plans):
    x, g, misses = rand(7).abs(), rand(7), []
    for exponent in (2.5, 1.5, math.pi):
        ours = gradients(lambda x, e=exponent: triton_ops.pow(x, e), [x], g)[1][0]
        assert_close(ours, g * exponent * x ** (exponent - 1))
        misses.append(fresh_plans.misses)
    assert 0 < misses[0] == misses[-1]


def test_predicates_take_tensors_that_require_grad():
    x, out = rand(4).requires_grad_(), torch.empty(4, dtype=torch.bool, device=DEVICE)
    assert_same(triton_ops.lt(x, 0, out=out), x < 0)
    doubled = x * 2
    triton_ops.gt_(doubled[:2], 0)
    assert torch.autograd.grad(doubled.sum(), x)[0].tolist() == [0, 0, 2, 2]


def test_fill_passes_the_gradient_to_its_value():
    x, value = rand(2, 3).requires_grad_(), tensor(2.0).requires_grad_()
    doubled = x * 2
    triton_ops.fill_(doubled[0], value)
    assert [g.tolist() for g in torch.autograd.grad(doubled.sum(), (x, value))] == [[[0] * 3, [2] * 3], 3]


@pytest.mark.parametrize(
    "steps", ["", "mul(t0,t1)", "mul(t0,s0)", "sum(t0)", "exp(t0,t0)", "print(t0)", "exp(t0);"]
)
def test_a_broken_formula_is_refused(steps):
    with pytest.raises(ValueError, match=r"step|no pointwise op"):
        torch.ops.triton_ops._derivative([rand(3)], [], steps)


@pytest.mark.parametrize("dtype", [bf16, f64], ids=str)
def test_batched_gradients(dtype):
    x = rand(3, dtype=dtype)
    jacobian = torch.autograd.functional.jacobian
    assert_same(jacobian(triton_ops.sin, x, vectorize=True), jacobian(triton_ops.sin, x))


def test_the_branch_not_taken_does_not_spoil_a_second_derivative():
    for name in ("elu", "softplus", "mish", "gelu", "silu"):
        assert torch.autograd.functional.hessian(getattr(triton_ops, name), tensor(100.0)).abs() < 1e-30, name
