"""enable(), disable() and enabled()."""

import itertools
import random
import threading
import warnings

import pytest
import torch
from helpers import DEVICE, assert_same, rand, run_python, tensor
from sample_calls import sample_call
from torch.autograd import forward_ad

import triton_ops
from triton_ops.routing import api as routing
from triton_ops.routing.aten import aten_mappings
from triton_ops.runtime import store
from triton_ops.testing import assert_matches_eager
from triton_ops.testing.compare import tensors_in
from triton_ops.testing.recorded.replay import Replay

aten, bf16 = torch.ops.aten, torch.bfloat16


pytestmark = pytest.mark.usefixtures("router")


def ran_ours(call):
    """The routed ops whose calls reached our kernels."""
    triton_ops.report(reset=True)
    call()
    return {row.op for row in triton_ops.report(reset=True).rows if row.where in ("triton", "interpreter")}


def reasons():
    return {row.why for row in triton_ops.report(reset=True).rows if row.where == "aten"}


def test_forward_backward_and_in_place():
    x, y = rand(4, 6).requires_grad_(), rand(6, 4).t()

    def step():
        out = torch.nn.functional.silu(x * y).add_(2.5).softmax(1).t().contiguous()
        return out, *torch.autograd.grad(out.cumsum(0).sum(), x)

    expected = step()
    with triton_ops.enabled(route="all"):
        names = "mul silu add_ _softmax copy_ cumsum sum silu_backward _softmax_backward_data flip".split()
        assert ran_ours(step) >= {f"aten.{name}" for name in names}
        torch.testing.assert_close(step(), expected, check_stride=True)
    assert not ran_ours(step)


def test_nesting():
    x = rand(3)

    def routed():
        return ran_ours(lambda: (x * x, x + x))

    triton_ops.disable()  # nothing to undo
    triton_ops.enable(route="all", include=["mul", torch.add])
    with triton_ops.enabled(route="all", exclude=aten.mul.Tensor):
        assert routed() == {"aten.add"}
        triton_ops.enable(route="all", include="aten::mul_")
        assert routed() == {"aten.mul"}
    with pytest.raises(KeyError), triton_ops.enabled(include=[]):
        assert routed() == set()
        raise KeyError
    assert routed() == {"aten.add", "aten.mul"}
    triton_ops.disable()
    assert routed() == set()


def test_it_undoes_completely_unless_another_thread_may_be_in_the_dispatcher(monkeypatch):
    def registered():
        return [torch._C._dispatch_dump(mapping.aten.name()) for mapping in aten_mappings().values()]

    threads = [threading.current_thread()]
    monkeypatch.setattr(threading, "enumerate", lambda: threads)
    triton_ops.disable()
    before = registered()
    with triton_ops.enabled(route="all"):
        assert before != registered()
    assert before == registered()
    with triton_ops.enabled(route="all"):
        threads.append(threading.Thread())
    assert before != registered() and not ran_ours(lambda: rand(3).sin())
    threads.pop(), triton_ops.disable()


def test_it_prints_nothing():
    with triton_ops.enabled():
        pass  # builds the launcher, which it would mention
    code = f"import torch, triton_ops; triton_ops.enable(route='all'); torch.ones(3, device='{DEVICE}') * 2"
    cache = str(store.FOLDER.parent)  # Inductor may have changed the variable since
    done = run_python("-W", "error::UserWarning", "-c", code, TRITON_CACHE_DIR=cache)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"include": ["sofmax"]}, "did you mean 'softmax'"),
        ({"exclude": "mm"}, "no op that we route"),
        ({"route": "fast"}, "route must be"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(ValueError, match=words):
        triton_ops.enable(**options)


@pytest.mark.parametrize(
    "name", ["clone", "to", "relu", "layer_norm", "rms_norm", "vector_norm", "unfold", "pad", "prelu"]
)
def test_our_names_choose_atens_ops(name):
    assert routing.policy(include=name, route="all").mappings


@pytest.mark.parametrize(
    "op", sorted({str(mapping.aten) for mapping in routing.policy(route="all").mappings})
)
def test_a_routed_call_gives_what_its_mapping_gives(op):
    """test_gate.py checks each mapping against eager."""
    mapping = aten_mappings()[op]
    if not routing._has_own_kernel(mapping, DEVICE.upper()):
        pytest.skip("aten has no such kernel on this device")
    rng, left_to_aten = random.Random(op), mapping.declared.left_to_aten
    replay = Replay(sample_call(op, rng))
    while left_to_aten and left_to_aten(*replay.our_call(*replay.made(replay.named, 0, "plain"))[1]):
        replay = Replay(sample_call(op, rng))
    args, kwargs = replay.made(replay.named, 0, "plain")
    expected = replay.subject(replay.named).ours(*args, **kwargs)
    routed = replay.for_timing(replay.named)[1]
    with triton_ops.enabled(route="all"):
        results = []
        assert ran_ours(lambda: results.append(routed())) >= {op.rpartition(".")[0]}
    torch.testing.assert_close(tensors_in(results), tensors_in(expected), equal_nan=True, check_stride=True)


BEYOND_64_BITS = "an argument of a kind that we do not take"
NUMBERS = [True, 3, 2**63, -0.0, 0.1, 1.003, 70000.0, 1e39, 1j]
OPERATIONS = [
    torch.add,
    torch.mul,
    torch.rsub,
    torch.div,
    torch.remainder,
    torch.Tensor.mul_,
    torch.Tensor.copy_,
]


@pytest.fixture(params=[torch.float32, torch.half, bf16, torch.float64], ids=str)
def each_default_dtype(request):
    torch.set_default_dtype(request.param)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int8, torch.half, torch.float32, torch.complex64], ids=str
)
def test_with_the_flag_off_numbers_reach_aten_as_they_would(dtype, each_default_dtype):
    def outcome(operation, x, number):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                result = operation(x.clone(), number)
            return result.dtype, result.shape, result._base is None, repr(result.tolist())
        except (RuntimeError, TypeError) as error:
            return type(error)

    inputs = [tensor([0.001, 3, 127]).to(dtype), tensor(0.001 if dtype.is_floating_point else 3).to(dtype)]
    calls = list(itertools.product(OPERATIONS, inputs, NUMBERS))
    expected = [outcome(*call) for call in calls]
    with triton_ops.enabled(route="all"), triton_ops.flags.override(use_stride_compute_kernel=False):
        assert [(call, outcome(*call)) for call in calls] == list(zip(calls, expected))
    assert triton_ops.report().kernel_calls == 0 and reasons() - {BEYOND_64_BITS} == {
        "use_stride_compute_kernel is off"
    }


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
def test_a_number_as_the_only_tensor():
    """jit.trace keeps numbers as tensors, and compares them with ops such as abs."""
    x = rand(3)
    with triton_ops.enabled(route="all"):
        traced = torch.jit.trace(lambda x: x * 1.5, x)
    assert_same(traced(x), x * 1.5)


REFUSED = [
    lambda x: x + x[:2],
    lambda x: x.long().add_(0.5),
    lambda x: x.add_(x.t()),
    lambda x: x.cumsum(5),
    lambda x: x.topk(9),
    lambda x: x.to(torch.int8).masked_fill(x > 0, 1000),
    lambda x: x.to(torch.int8).masked_fill(x > 0, tensor(1000)),
    lambda x: x.half().masked_fill_(x > 0, tensor(-1e9)),
    lambda x: torch.layer_norm(x, [3], x[0].double()),
    lambda x: aten.native_layer_norm_backward(x, x, [3], x[:, :1], x[:, :1], x[0], x[0, :2], [True] * 3),
    lambda x: x[0].expand(3, 3).mul_(2),
    lambda x: (x > 0).neg(),
]


@pytest.mark.parametrize("call", REFUSED)
def test_errors_are_eagers(call):
    with pytest.raises(Exception) as expected:
        call(rand(3, 3))
    with triton_ops.enabled(route="all"), pytest.raises(expected.type) as raised:
        call(rand(3, 3))
    assert str(raised.value) == str(expected.value)


def test_a_deprecated_condition_warns_as_in_eager():
    x, condition = rand(3), tensor([0, 1, 2]).byte()

    def warned():
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            torch.where(condition, x, x)
        return [(each.category, str(each.message)) for each in seen]

    always = torch.is_warn_always_enabled()
    torch.set_warn_always(True)  # or torch warns only once in a process
    try:
        expected = warned()
        with triton_ops.enabled(route="all"):
            assert warned() == expected
    finally:
        torch.set_warn_always(always)
    assert expected and all("uint8 condition" in message for _, message in expected)
    assert reasons() == {"a deprecated type of condition"}


def test_a_fill_from_another_type_is_left_to_aten():
    """On CUDA it refuses a CPU value that overflows."""
    x, value = rand(3), torch.tensor(2)
    with triton_ops.enabled(route="all"):
        x.fill_(value)
    assert x.tolist() == [2] * 3 and reasons() == {"a value of another type, which may overflow"}


def test_what_only_aten_can_do():
    z, x = torch.complex(rand(4), rand(4)), rand(4)

    def calls():
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(forward_ad.make_dual(x, x) * x + x.flip(0)).tangent
        return z * 2, z.conj().imag.clone(), x[:1].clone().expand(3).fill_(2), x.cpu().double(), tangent

    expected = calls()
    with triton_ops.enabled(route="all"):
        assert_same(calls(), expected)
    assert {"dtype complex64", "a lazy or named tensor"} <= reasons()


def test_a_remembered_call_takes_its_own_arguments():
    x, y = rand(4, 5), rand(4, 5)

    def calls():
        products = (
            x * x,
            x * y,
            y * x,
            torch.cat([x, x]),
            torch.cat([y, x]),
            x.clone().copy_(y),
            x.clone().sub_(y),
        )
        scaled = [
            (torch.add(x, a, alpha=b), x.clamp(a, b), x.softmax(1)) for a, b in [(0.5, 0.5), (0.25, 2.0)]
        ]
        slopes = [aten.leaky_relu_backward(y, x, slope, False) for slope in (0.1, 0.3)]
        return products, scaled, slopes, [torch.layer_norm(x, [5], eps=eps) for eps in (0.1, 2.0)]

    expected = calls()
    with triton_ops.enabled(route="all"):
        torch.testing.assert_close(calls(), expected)
    assert not reasons()


def test_versions_are_counted_as_in_eager():
    def versions():
        x = rand(4)
        return x.mul_(2)._version, x.clone()._version, x.half()._version

    expected = versions()
    with triton_ops.enabled(route="all"):
        assert versions() == expected


def test_other_threads_are_routed_too():
    x = rand(3)
    with triton_ops.enabled(route="all"):
        thread = threading.Thread(target=lambda: x * x)
        assert ran_ours(lambda: (thread.start(), thread.join())) == {"aten.mul"}


def test_our_own_ops_and_the_gate_are_unaffected():
    x = rand(5)
    with triton_ops.enabled(route="all"):
        assert ran_ours(lambda: triton_ops.mul(x, x)) == {"mul"}
        assert ran_ours(lambda: assert_matches_eager(triton_ops.neg, x, check_gradients=False)) == {"neg"}


def test_include_always_routes_what_it_names():
    x, index = rand(4, 3), tensor([0, 2, 2, 1])
    with triton_ops.enabled(include=["index_add", "softmax"]):
        assert ran_ours(lambda: x.index_add(0, index, x).softmax(1)) == {"aten.index_add", "aten._softmax"}


@pytest.mark.parametrize("router", ["launcher"], indirect=True)
def test_by_default_aten_keeps_the_calls_on_which_it_is_faster():
    x, index, vocabulary = rand(2, 2000), tensor([0, 1]), rand(2, 50257, dtype=torch.bfloat16)
    with triton_ops.enabled():
        assert ran_ours(lambda: (x.exp(), x[:1, :1].sin(), x.softmax(1))) == {
            "aten.exp",
            "aten.sin",
            "aten._softmax",
        }
        assert ran_ours(lambda: x.view(2, 5, 400).log_softmax(1)) == {"aten._log_softmax"}
        vocabulary.log_softmax(1), torch._softmax_backward_data(vocabulary, vocabulary, 1, torch.bfloat16)
        x[:, :9].softmax(1), torch.cat([x] * 5), x.scatter_reduce(1, index[:, None], x, "prod")
        assert reasons() == {"aten is faster on such calls"}


@pytest.mark.parametrize("router", ["python"], indirect=True)
@pytest.mark.in_python
def test_by_default_the_cpu_is_left_alone():
    with triton_ops.enabled():
        torch.ones(2048, 2048).t() + torch.ones(2048)
    assert not triton_ops.report().rows


@pytest.mark.parametrize(
    "update",
    [
        lambda x, y: x.sub_(y[:, :1]),
        lambda x, y: x.div_(y[:, -1:].expand_as(y)),
        lambda x, y: x[:, 1:].copy_(y[:, :-1]),
        lambda x, y: x[:, 1:].addcmul_(y[:, :-1], y[:, :1]),
    ],
)
def test_an_input_that_overlaps_the_output_is_read_first(update):
    x = rand(3, 9000)
    expected = x.clone()
    update(expected, x.clone())
    with triton_ops.enabled(route="all"):
        update(x, x)
    torch.testing.assert_close(x, expected)
    assert ("copy", "an input overlaps the output") in {
        (row.where, row.why) for row in triton_ops.report().rows
    }


TOGGLING = f"""
import contextlib, sys, threading, time, torch, fake_driver, triton_ops
x, stop, wrong = torch.ones(4, device="{DEVICE}"), threading.Event(), []
triton_ops.add(triton_ops.mul(x, 2), 1)  # compiles

def compute():
    while not stop.is_set():
        wrong.extend({{*(x * 2 + 1).tolist()}} - {{3}})

def toggle():
    for _ in range(150):
        with triton_ops.enabled(route="all"):
            time.sleep(0.001)

with fake_driver.in_use() if sys.argv[1] == "fake" else contextlib.nullcontext():
    threads = [threading.Thread(target=each) for each in (compute, toggle)]
    [thread.start() for thread in threads]
    toggle(), threads[1].join(), stop.set(), threads[0].join()
    ran = triton_ops.report(reset=True).kernel_calls
    x * 2
    print(wrong, ran > 0, triton_ops.report().rows)
"""


@pytest.mark.long
def test_entering_and_leaving_beside_other_threads(router):
    done = run_python("-c", TOGGLING, "fake" if (router, DEVICE) == ("launcher", "cpu") else "none")
    assert (done.returncode, done.stdout) == (0, "[] True ()\n"), done.stderr


def test_the_report_ranks_by_bytes():
    small, large = rand(10), rand(1000)
    with triton_ops.enabled(route="all"):
        small.sin(), small.sin(), large.exp(), torch.complex(small, small).cos()
    lines = str(report := triton_ops.report()).splitlines()
    assert [(row.op, row.calls, row.bytes) for row in report.rows] == [
        ("aten.exp", 1, 8000),
        ("aten.cos", 1, 160),
        ("aten.sin", 2, 160),
    ]
    assert lines[0] == "Our kernels: 3 calls, 8.2 kB (98%). Left to aten: 1 calls, 160 B."
