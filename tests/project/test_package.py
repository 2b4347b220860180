"""What an install holds, what an import does, and what editors see."""

import ast
import inspect
import os
import shutil
import subprocess
import sys

import jedi
import pytest
from helpers import ROOT, run_python

import signatures
import triton_ops


def test_a_wheel_built_from_the_sdist_runs_outside_the_checkout(tmp_path):
    def python(*args, **environment):
        done = subprocess.run(
            [sys.executable, *args],
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    shutil.copytree(
        ROOT / "triton_ops", tmp_path / "source/triton_ops", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    python("-m", "build", "--no-isolation", "--outdir", "dist", "source")
    shutil.unpack_archive(next(tmp_path.glob("dist/*.whl")), site := tmp_path / "site", "zip")

    def files(root):
        return {x.relative_to(root) for x in (root / "triton_ops").rglob("*.*") if x.suffix != ".pyc"}

    assert files(site) == files(ROOT) and (site / "triton_ops/py.typed").exists()
    assert "inductor:backend" in next(site.glob("*.dist-info/entry_points.txt")).read_text()
    assert python("-c", "import triton_ops; print(triton_ops.__file__)", PYTHONPATH=str(site)).startswith(
        str(site)
    )


IMPORT = """
import gc, os, sys, torch, triton, warnings

def settings():
    backends = torch.backends
    return [
        torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads(), torch.is_grad_enabled(),
        torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled(),
        backends.cudnn.benchmark, backends.cudnn.allow_tf32, torch.get_rng_state().tolist(),
        dict(os.environ), list(warnings.filters), gc.isenabled(), torch._C._dispatch_dump("aten::add.Tensor"),
    ]

before = settings()
sys.modules.update(dict.fromkeys(["pytest", "hypothesis", "expecttest", "transformers", "matplotlib"]))
import triton_ops, triton_ops.testing
assert settings() == before and not torch.cuda.is_initialized()
assert not torch.cuda.is_available() or not torch._C._cuda_hasPrimaryContext(0)
assert not {"torch._dynamo", "torch._inductor", "torch.distributed.tensor"} & set(sys.modules)
"""


def test_importing_changes_nothing():
    done = run_python("-W", "error", "-c", IMPORT, TRITON_INTERPRET=None)
    assert done.returncode == 0, done.stderr


def test_the_stub_is_current():
    assert (ROOT / "triton_ops/__init__.pyi").read_text() == signatures.stub(), "run `make generate`"


@pytest.mark.parametrize("name", ["add", "sin", "mul_", "relu", "cumsum", "enable"])
def test_an_editor_shows_the_signature_and_the_docstring(name, tmp_path_factory, monkeypatch):
    # Workers that shared a cache would read each other's half-written files.
    monkeypatch.setattr(jedi.settings, "cache_directory", tmp_path_factory.getbasetemp() / "jedi")
    script = jedi.Script(
        f"import triton_ops\ntriton_ops.{name}(",
        project=jedi.Project(ROOT),
        environment=jedi.InterpreterEnvironment(),
    )
    (shown,), function = script.get_signatures(), getattr(triton_ops, name)
    assert [each.name for each in shown.params] == list(inspect.signature(function).parameters)
    assert shown.docstring(raw=True) == inspect.getdoc(function)


LAYERS = "__main__ testing routing ops library kernels runtime overlap iterator sizes reporting tables dtypes flags _compat".split()


def test_imports_point_down():
    """As docs/internals/architecture.md lists them."""
    upward = []
    for path in (ROOT / "triton_ops").rglob("*.py"):
        own = path.relative_to(ROOT / "triton_ops").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())) if own != "__init__" else ():
            if isinstance(node, ast.ImportFrom) and node.module.startswith("triton_ops"):
                used = node.module.split(".")[1:2] or [each.name for each in node.names]
                upward += [(path.name, name) for name in used if LAYERS.index(name) < LAYERS.index(own)]
    assert not upward
