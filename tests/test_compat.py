"""The private APIs behind _compat still mean what we take them to mean.

Those of torch.compile are exercised in test_compile*.py, and those of Triton in test_builds.py.
"""

import re

import pytest
import torch
from helpers import DEVICE, ROOT, rand, run_python
from torch.autograd import forward_ad

import triton_ops
from triton_ops import _compat


def test_plain_calls_skip_the_second_dispatch(monkeypatch):
    monkeypatch.setattr(_compat, "call_below_autograd", lambda *args: pytest.fail("dispatched twice"))
    triton_ops.add(rand(3), torch.tensor(1.0))
    triton_ops.add_(rand(3), rand(3).requires_grad_())
    assert triton_ops.report().kernel_calls == 2


def test_autograd_state():
    assert not _compat.forward_ad_possible() and not _compat.transforms_active()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(rand(2), rand(2))
        assert _compat.forward_ad_possible() and _compat.has_tangent(dual)
        assert not _compat.has_tangent(_compat.primal(dual))
    assert torch.func.grad(lambda x: x * _compat.transforms_active())(torch.ones(())) == 1
    with _compat.set_autograd_modes(False, False):
        assert _compat.autograd_modes() == (False, False)
    assert _compat.autograd_modes() == (True, True)


def test_tensor_queries():
    x = rand(3).requires_grad_()
    assert _compat.any_requires_grad(1, out=x) and not _compat.any_requires_grad(x.detach(), 1)
    assert _compat.shares_storage(x, x[1:]) and not _compat.shares_storage(x, x.clone())
    assert _compat.why_autograd_forbids_writing((x * 1)[1:]) is None
    assert not _compat.has_data_dependent_size(x)


def test_dynamo_stays_out_of_hidden_functions():
    def inner(x):
        return x + torch.compiler.is_dynamo_compiling()

    hidden = _compat.hide_from_dynamo(lambda x: inner(x))

    @torch.compile(backend="eager")
    def outer(x):
        return torch.compiler.disable(lambda x: hidden(x), recursive=False)(x)

    assert outer(torch.zeros(())) == 0


@pytest.mark.gpu
def test_cuda_shortcuts():
    assert _compat.current_device() == torch.cuda.current_device()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert _compat.current_stream(0) == side.cuda_stream
    x = _compat.empty_on_current_device((2, 3), (1, 2), torch.int16)
    assert (x.shape, x.stride(), x.dtype, x.device.type) == ((2, 3), (1, 2), torch.int16, DEVICE)
    assert x.data_ptr() % 16 == 0
    with torch.inference_mode():
        assert _compat.empty_on_current_device((), (), torch.bool).is_inference()


def test_private_apis_stay_in_one_package():
    others = [path for path in (ROOT / "triton_ops").rglob("*.py") if path.parent.name != "_compat"]
    assert others and not [
        path.name for path in others if re.search(r"torch\._(?!_version__)", path.read_text())
    ]


EDITED_AFTER_IMPORT = """
import gc, pathlib, sys
source = pathlib.Path(sys.argv[1], "edited.py")
source.write_text("from triton_ops._compat import jit\\n@jit\\ndef one(x):\\n    return x + 1\\n")
sys.path.insert(0, sys.argv[1])
from edited import one
assert gc.isenabled() and "_src" not in vars(one)
source.write_text("\\n@jit\\ndef other(x):\\n    return x + 22\\n")
assert one.arg_names == ["x"] and "x + 1" in one.src
"""


def test_kernels_are_parsed_late_but_as_they_were_imported(tmp_path):
    done = run_python("-c", EDITED_AFTER_IMPORT, str(tmp_path), TRITON_INTERPRET=None)
    assert done.returncode == 0, done.stderr


WITHOUT_SOME = """
import pytest, torch
del torch._C._dynamo.guards._empty_strided_cuda, torch._C._dispatch_keys
vars(torch._C).pop("_cuda_getCurrentRawStream", None)
import triton_ops
x = torch.ones(3, device="cuda" if torch.cuda.is_available() else "cpu")
assert triton_ops.cumsum(x).tolist() == [1, 2, 3] and triton_ops.report().kernel_calls == 1
with triton_ops.enabled(route="all"), pytest.raises(AttributeError, match="needs torch._C._dispatch_keys.*tested on"):
    x + x
"""


def test_a_missing_api_has_a_stand_in_or_a_clear_error():
    done = run_python("-c", WITHOUT_SOME)
    assert done.returncode == 0, done.stderr
