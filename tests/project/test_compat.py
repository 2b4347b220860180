"""The private APIs behind _compat still mean what we take them to mean.

Those of torch.compile are exercised in test_compile*.py, and those of Triton in test_builds.py.
"""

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


def test_private_apis_stay_in_one_package():
    others = [path for path in (ROOT / "triton_ops").rglob("*.py") if path.parent.name != "_compat"]
    assert others and not [
        path.name for path in others if re.search(r"torch\._(?!_version__)", path.read_text())
    ]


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
