import re
import runpy

import pytest
from helpers import DEVICE, ROOT

import registry
import triton_ops

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_op_table_is_current():
    assert registry.table() in (ROOT / "docs/ops.md").read_text()


def test_the_catalogue_has_every_public_op():
    entries = registry.CATALOGUE
    listed = {entry.name for entry in entries}
    listed |= {entry.name + "_" for entry in entries if entry.has_in_place}
    assert set(triton_ops.__all__) - listed == {
        "FallbackError",
        "flags",
        "pointwise",
        "report",
        "testing",
        "enable",
        "enable_for",
        "enabled",
        "disable",
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for backend in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{backend}_SOCKET_IFNAME", "lo")
    text = page.read_text()
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        source = (
            tmp_path / f"example_{abs(hash(example))}.py"
        )  # Triton reads a function's source from its file
        source.write_text(example.replace('"cuda"', repr(DEVICE)))
        runpy.run_path(str(source))
    assert all((page.parent / target).exists() for target in re.findall(r"\]\(([^):#]+)\)", text))


def test_the_gate_documents_its_public_names():
    text = (ROOT / "docs/gate.md").read_text()
    assert [
        name for name in triton_ops.testing.__all__ if f"`{name}" not in text and f" {name}(" not in text
    ] == []
