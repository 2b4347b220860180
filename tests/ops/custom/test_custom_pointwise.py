"""`triton_ops.pointwise`."""

import inspect
import io

import pytest
import torch
import triton
import triton.language as tl
from custom_ops import cube, rotate, rotate_in_torch, scale_unmasked, sum_and_one, swiglu, swiglu_in_torch
from helpers import DEVICE, QUICKLY, assert_same, paths_taken, rand, run_python, tensor
from hypothesis import given, settings, strategies as st
from layouts import GUARD, shapes, views
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from transforms import TRANSFORMS

import triton_ops
from triton_ops import pointwise

f64, f32, bf16, i32 = torch.float64, torch.float32, torch.bfloat16, torch.int32


@settings(max_examples=10)
@given(data=st.data(), shape=shapes(most=3000), dtype=st.sampled_from([i32, torch.int64]))
def test_several_outputs_in_any_layout(path_flags, data, shape, dtype):
    inputs = [data.draw(views(shape)).random(dtype) for _ in range(4)]
    expected = rotate_in_torch(*inputs)
    assert_same(rotate(*inputs), expected)

    places = [data.draw(views(tuple(x.shape), broadcast=False)) for x in expected]
    buffers = [rand(view.end + 2 * GUARD, dtype=x.dtype) for view, x in zip(places, expected)]
    wholes = [buffer.clone() for buffer in buffers]
    rotate(*inputs, out=[view.within(buffer) for view, buffer in zip(places, buffers)])
    for view, whole, x in zip(places, wholes, expected):
        view.within(whole).copy_(x)
    assert_same(buffers, wholes)


@pytest.mark.parametrize(("path", "rows"), [("tiled", 70), ("narrow", 3)])
def test_several_outputs_on_every_path(path, rows):
    inputs = rand(rows, 400, dtype=i32), rand(400, rows, dtype=i32).t(), rand(400, dtype=i32), 3
    assert_same(rotate(*inputs), rotate_in_torch(*inputs))
    assert paths_taken() == {f"{path}, 32-bit"}


def test_swiglu_reads_the_halves_of_a_projection_in_place():
    gate, up = rand(6, 128, dtype=bf16).chunk(2, -1)
    assert_close(swiglu(gate, up), swiglu_in_torch(gate.float(), up.float()).to(bf16))
    assert_same(torch.ops.tests.swiglu(gate, up), swiglu(up=up, gate=gate))
    assert {(row.op, row.why) for row in triton_ops.report().rows} == {("swiglu", "flat, 32-bit")}
    assert swiglu.__doc__ == "silu(gate) * up." and list(inspect.signature(swiglu).parameters) == [
        "gate",
        "up",
    ]


@pytest.mark.xdist_group("memory")
def test_huge_strides():
    values = rand(3, 2, dtype=bf16)
    far = torch.empty_strided((3, 2), (2**30 + 8, 1), dtype=bf16, device=DEVICE).copy_(values)
    assert_same(swiglu(far, values), swiglu(values, values))


def test_promotion_and_numbers():
    ints, halves = rand(4, dtype=i32), rand(4, dtype=bf16)
    assert swiglu(ints, ints).dtype == swiglu(ints, 2).dtype == swiglu(halves, rand(4)).dtype == f32
    assert (
        swiglu(halves, 2.5).dtype
        == swiglu(halves[0], 2.5).dtype
        == swiglu(halves, tensor(2.0, f64)).dtype
        == bf16
    )
    assert_same(cube(ints), ints**3)
    assert rotate(tensor([1.0], f64), 0, 0.1, 0)[0].item() == 0.1
    assert rotate(tensor([2**-10], torch.float16), 0, 2.0**20, 0)[0].item() == 1024
    assert rotate(tensor(2**-10, torch.float16), 0, 2.0**20, 0)[0].item() == 1024
    assert_same(rotate(ints.to(torch.int8), 0, 300, 0)[0], ints.to(torch.int8) * 300)
    total, one = sum_and_one(ints, 1, ints, True, 2**20, ints)
    assert_same((total, one), (3 * ints + 2**20 + 2, torch.ones_like(ints)))


def test_masks_stay_bool():
    assert scale_unmasked(tensor([1, 2, 3]), 2, tensor([True, False, True])).tolist() == [0, 4, 0]


def test_a_wide_output_has_wide_gradients():
    x, factor = tensor([300, 400], torch.float16), tensor(1.0).requires_grad_()
    assert torch.autograd.grad(scale_unmasked(x, factor), factor, tensor([1024.0] * 2))[0] == 716800


def test_compiled_with_a_size_that_depends_on_data(fresh_compiler):
    def picked(x):
        return swiglu(x[x[:, 0] > 0], x[0]).sum()

    x = rand(9, 4).requires_grad_()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(picked, backend="aot_eager", fullgraph=True)(x)
    assert_close(torch.autograd.grad(compiled, x), torch.autograd.grad(picked(x), x))


def test_a_changed_derivative_changes_the_key_of_cached_graphs(fresh_compiler):
    keys = []
    for name, derivative in (("first", lambda g, x: g), ("second", lambda g, x: g / 2)):
        torch.compile(pointwise(f"tests::{name}", derivative=derivative)(halve), backend="eager")(rand(3))
        keys.append(torch._inductor.config.unsafe_marked_cacheable_functions[f"tests::{name}"])
    assert keys[0] != keys[1]


def test_constants_and_defaults():
    x, y, cos = rand(3, 5)
    assert_close(rotate(x, y, cos, clockwise=True), rotate_in_torch(x, y, cos, 0.25, True))
    assert_close(torch.ops.triton_ops_custom.rotate(x, y, cos, x), rotate_in_torch(x, y, cos, x))


def rotated(function):
    return lambda *inputs: function(*inputs, clockwise=True)[:2]


def test_derivatives_of_several_outputs():
    inputs = [rand(*shape, dtype=f64).requires_grad_() for shape in ((2, 3), (2, 1), (3,), ())]
    assert gradcheck(rotated(rotate), inputs, check_forward_ad=True, fast_mode=True)
    assert not rotate(*inputs)[2].requires_grad


@pytest.mark.parametrize("transform", ["grad", "jvp", "jacrev", "jacfwd", "vmap", "functionalize"])
def test_torch_func(transform):
    inputs = rand(2, 3, dtype=f64), rand(3, dtype=f64)
    assert_close(TRANSFORMS[transform](swiglu, inputs), TRANSFORMS[transform](swiglu_in_torch, inputs))


def test_the_backward_pass_is_one_kernel_that_writes_only_what_is_wanted():
    gate, up, g = rand(3, 50)
    result = swiglu(gate, up.requires_grad_())
    triton_ops.report(reset=True)
    assert_close(torch.autograd.grad(result, up, g), torch.autograd.grad(swiglu_in_torch(gate, up), up, g))
    assert triton_ops.report().kernel_calls == 1
    unwanted, wanted = torch.ops.tests.swiglu_backward(g, gate, up.detach(), wanted=[False, True])
    assert (unwanted.numel(), wanted.numel()) == (0, 50)


def test_higher_orders_need_a_derivative_on_tensors():
    x = rand(3, dtype=f64).requires_grad_()
    assert gradgradcheck(cube, [x], **QUICKLY)
    (first,) = torch.autograd.grad(swiglu(x, x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="For higher orders"):
        first.sum().backward()


def test_a_missing_derivative_is_never_zero():
    x = rand(3).requires_grad_()
    with pytest.raises(NotImplementedError, match="without a `derivative`"):
        sum_and_one(*[x] * 6)[0].sum().backward()
    with pytest.raises(NotImplementedError, match="without a `derivative`"):
        torch.func.jvp(lambda x: sum_and_one(*[x] * 6)[0], (x,), (x,))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled(backend, fresh_compiler):
    def step(projection, x):
        a, b, flag = rotate(swiglu(*projection.chunk(2, -1)), x.t(), 0.5, clockwise=True)
        return (cube(a) + b * flag).sum()

    compiled = torch.compile(step, backend=backend, fullgraph=True, dynamic=True)
    for rows in (3, 7):
        inputs = rand(rows, 10).requires_grad_(), rand(5, rows).requires_grad_()
        assert_close(
            torch.autograd.grad(compiled(*inputs), inputs), torch.autograd.grad(step(*inputs), inputs)
        )


def test_exported(fresh_compiler):
    class Gate(torch.nn.Module):
        def forward(self, x):
            return swiglu(*x.chunk(2, -1))

    torch.export.save(torch.export.export(Gate(), (x := rand(3, 8),)), stored := io.BytesIO())
    assert_same(torch.export.load(stored).module()(x), Gate()(x))


def test_opcheck(fresh_compiler):
    inputs = [rand(4, 3).t().requires_grad_() for _ in range(4)]
    assert set(torch.library.opcheck(torch.ops.triton_ops_custom.rotate.default, inputs).values()) == {
        "SUCCESS"
    }


WITHOUT_KERNELS = """
import pytest, torch, triton_ops
from custom_ops import rotate, rotate_in_torch, swiglu
x = torch.randn(4, 3).t()
torch.testing.assert_close(rotate(x, x, 2), rotate_in_torch(x, x, 2, 0.25))
assert triton_ops.report().fallbacks == 1
assert torch.autograd.gradcheck(lambda x: rotate(x, x, 2)[:2], [x.double().requires_grad_()])
with pytest.raises(NotImplementedError, match="no `reference`"):
    swiglu(x, x)

from launches import bf16, meta, variant_of
from triton.backends.compiler import GPUTarget
from triton_ops.library.register import OVERLOADS
op, values = OVERLOADS["triton_ops_custom.rotate.default"].op, (*[meta(64, 64, dtype=bf16)] * 4, True, [])
variant_of(op.plan(values, op.meta(values, ())).work.steps[0][0]).compile(GPUTarget("cuda", 90, 32))
"""


def test_on_the_cpu_without_the_interpreter_and_built_ahead_of_time():
    done = run_python("-c", WITHOUT_KERNELS, TRITON_INTERPRET=None)
    assert done.returncode == 0, done.stderr


@triton.jit
def halve(x):
    return x / 2


@triton.jit
def pair(x):
    return x, x


@triton.jit
def passes_a_pair_on(x):
    return pair(x)


@triton.jit
def stores(pointer):
    tl.store(pointer, 1)


@triton.jit
def no_inputs(mode: tl.constexpr = 1):
    return mode


@triton.jit
def no_default(x, mode: tl.constexpr):
    return x


@triton.jit
def constant_first(mode: tl.constexpr, x):
    return x


@triton.jit
def reserved(out):
    return out


@triton.jit
def two_gradients(g, x):
    return g, x


@triton.jit
def gradient_last(x, g):
    return g * x


@triton.jit
def centred(x):
    return x - tl.max(x)


@triton.jit
def no_gradient(g, x):
    return None


MISTAKES = {
    "then the inputs": lambda: pointwise("wrong", derivative=gradient_last)(halve),
    "calls tl.max": lambda: pointwise("wrong")(centred),
    "returns None": lambda: pointwise("wrong", derivative=no_gradient)(halve),
    "needs a name": lambda: pointwise(halve),
    "neither an identifier": lambda: pointwise("my op"),
    "namespace 'aten' is taken": lambda: pointwise("aten::halve"),
    "exists already": lambda: pointwise("quantized::add")(halve),
    "Put @triton.jit": lambda: pointwise("wrong")(lambda x: x),
    "must return its results": lambda: pointwise("wrong")(stores),
    "has no inputs": lambda: pointwise("wrong")(no_inputs),
    "needs a default": lambda: pointwise("wrong")(no_default),
    "must come before": lambda: pointwise("wrong")(constant_first),
    "parameter named 'out'": lambda: pointwise("wrong")(reserved),
    "outputs says 3": lambda: pointwise("wrong", outputs=3)(pair),
    "outputs must be": lambda: pointwise("wrong", outputs=[torch.complex64])(halve),
    "promotion must be": lambda: pointwise("wrong", promotion="int"),
    "must be a function": lambda: pointwise("wrong", derivative=2),
    r"as in \(grad, x\)": lambda: pointwise("wrong", derivative=halve)(halve),
    "must return 1 value": lambda: pointwise("wrong", derivative=two_gradients)(halve),
    "'up' is missing": lambda: swiglu(rand(2)),
    "takes the inputs": lambda: swiglu(rand(2), rand(2), mode=1),
    "at least one input": lambda: swiglu(1, 2),
    "cannot be a str": lambda: swiglu(rand(2), "2"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_get_a_clear_message_and_register_nothing(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()
    assert not hasattr(torch.ops.triton_ops_custom, "wrong")


@pytest.mark.in_python
def test_mistakes_that_show_at_the_first_call():
    with pytest.raises(RuntimeError, match=r'(?s)halve.*pass promotion="float"'):
        pointwise("tests::halve")(halve)(rand(3, dtype=i32))
    with pytest.raises(RuntimeError, match=r"(?s)passes.*another number of values"):
        pointwise("tests::passes")(passes_a_pair_on)(rand(3))
    with pytest.raises(TypeError, match="must return 1 tensor"):
        pointwise("tests::twice", derivative=lambda g, x: (g, g))(halve)(rand().requires_grad_()).backward()
    assert_same(pointwise("tests::told", outputs=2)(passes_a_pair_on)(x := rand(3)), (x, x))
