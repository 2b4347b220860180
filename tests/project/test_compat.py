"""The private APIs behind _compat still mean what we take them to mean.

Those of torch.compile are exercised in test_compile*.py, and those of Triton in test_ahead_of_time.py.
"""

import ast
import re

import pytest
import torch
from helpers import DEVICE, ROOT, rand, run_python
from torch.autograd import forward_ad

import triton_ops
from triton_ops._compat.autograd import (
    any_requires_grad,
    autograd_modes,
    forward_ad_possible,
    has_tangent,
    primal,
    set_autograd_modes,
    shares_storage,
    transforms_active,
    why_autograd_forbids_writing,
)
from triton_ops._compat.compiler import has_data_dependent_size, hide_from_dynamo
from triton_ops._compat.device import current_device, current_stream, empty_on_current_device
from triton_ops.library.register import REGISTERED


def test_plain_calls_skip_the_second_dispatch(monkeypatch):
    monkeypatch.setattr(
        "triton_ops.library.autograd.call_below_autograd", lambda *args: pytest.fail("dispatched twice")
    )
    triton_ops.add(rand(3), torch.tensor(1.0))
    triton_ops.add_(rand(3), rand(3).requires_grad_())
    assert triton_ops.report().kernel_calls == 2


def test_autograd_state():
    assert not forward_ad_possible() and not transforms_active()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(rand(2), rand(2))
        assert forward_ad_possible() and has_tangent(dual)
        assert not has_tangent(primal(dual))
    assert torch.func.grad(lambda x: x * transforms_active())(torch.ones(())) == 1
    with set_autograd_modes(False, False):
        assert autograd_modes() == (False, False)
    assert autograd_modes() == (True, True)


def test_tensor_queries():
    x = rand(3).requires_grad_()
    assert any_requires_grad(1, out=x) and not any_requires_grad(x.detach(), 1)
    assert shares_storage(x, x[1:]) and not shares_storage(x, x.clone())
    assert why_autograd_forbids_writing((x * 1)[1:]) is None
    assert not has_data_dependent_size(x)


def test_dynamo_stays_out_of_hidden_functions():
    def inner(x):
        return x + torch.compiler.is_dynamo_compiling()

    hidden = hide_from_dynamo(lambda x: inner(x))

    @torch.compile(backend="eager")
    def outer(x):
        return torch.compiler.disable(lambda x: hidden(x), recursive=False)(x)

    assert outer(torch.zeros(())) == 0


@pytest.mark.gpu
def test_cuda_shortcuts():
    assert current_device() == torch.cuda.current_device()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert current_stream(0) == side.cuda_stream
    x = empty_on_current_device((2, 3), (1, 2), torch.int16)
    assert (x.shape, x.stride(), x.dtype, x.device.type) == ((2, 3), (1, 2), torch.int16, DEVICE)
    assert x.data_ptr() % 16 == 0
    with torch.inference_mode():
        assert empty_on_current_device((), (), torch.bool).is_inference()


NAMED_TUPLE_API = {"_replace", "_fields", "_field_defaults", "_asdict", "_make"}
TRITON_INTERNALS = re.compile(
    r"triton\.(runtime|compiler|backends|knobs|tools|experimental)\b"
    r"|(tl|triton\.language)\.(core|semantic|standard|target_info|extra\.(?!libdevice))"
)
"""Private in all but name: they change from release to release."""


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_apis_in(source):
    """Without types to go by, a private attribute is foreign unless this file or an op of ours defines it."""
    nodes = list(ast.walk(ast.parse(source)))
    ours = NAMED_TUPLE_API | set(REGISTERED)
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            ours.add(node.name)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls"):
            if isinstance(node.ctx, ast.Store):
                ours.add(node.attr)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            ours.add(node.id)

    def is_foreign(owner, name):
        if re.fullmatch(r"(torch\.ops\.)?aten|torch\.ops\.triton_ops", owner):  # schemas do not change
            return False
        is_library = re.fullmatch(r"(torch|triton|tl|Tensor)(\.\w+)*", owner)
        return is_private(name) and (is_library or name not in ours)

    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for path in (prefix + each.name for each in node.names):
                package, *parts = path.split(".")
                if package in ("torch", "triton") and (
                    any(map(is_private, parts)) or TRITON_INTERNALS.match(path)
                ):
                    yield path
        elif isinstance(node, ast.Attribute):
            if is_foreign(ast.unparse(node.value), node.attr) or TRITON_INTERNALS.match(ast.unparse(node)):
                yield ast.unparse(node)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            owner, name = node.args[:2]
            if isinstance(name, ast.Constant) and is_foreign(ast.unparse(owner), name.value):
                yield ast.unparse(node)
        elif isinstance(node, ast.Constant) and re.search(r"\b(torch|triton)\._[^_]", str(node.value)):
            yield node.value


def test_private_apis_stay_in_one_package():
    package = ROOT / "triton_ops"
    others = [path for path in package.rglob("*.py") if not path.is_relative_to(package / "_compat")]
    found = {
        (str(path.relative_to(ROOT)), use) for path in others for use in private_apis_in(path.read_text())
    }
    assert others and not found


@pytest.mark.parametrize(
    "source",
    [
        "torch._C",
        "x._base",
        "self._version",
        "getattr(x, '_base', None)",
        "torch._softmax(x, 0, False)",
        "from torch import _dynamo",
        "from torch.utils._pytree import tree_map",
        "import triton._C",
        "from triton.runtime import driver",
        "triton.compiler.ASTSource",
        "tl.core.builtin",
        "import_module('torch._inductor')",
    ],
)
def test_a_private_api_would_be_found(source):
    assert list(private_apis_in(source))


EDITED_AFTER_IMPORT = """
import gc, pathlib, sys
source = pathlib.Path(sys.argv[1], "edited.py")
source.write_text("from triton_ops._compat.language import jit\\n@jit\\ndef one(x):\\n    return x + 1\\n")
sys.path.insert(0, sys.argv[1])
from edited import one
assert gc.isenabled() and "_src" not in vars(one)
source.write_text("\\n@jit\\ndef other(x):\\n    return x + 22\\n")
assert one.arg_names == ["x"] and "x + 1" in one.src
"""


def test_kernels_are_parsed_late_but_as_they_were_imported(tmp_path):
    done = run_python("-c", EDITED_AFTER_IMPORT, str(tmp_path), TRITON_INTERPRET=None)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("module", "version"), [("torch", "2.10.0+cu128"), ("triton", "3.5.1")])
def test_an_old_version_is_refused(module, version):
    done = run_python("-c", f"import {module}; {module}.__version__ = {version!r}; import triton_ops")
    assert f"ImportError: triton_ops needs {module}" in done.stderr and version in done.stderr
