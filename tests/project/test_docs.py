"""The manual's examples run, its quotations and signatures match the source, and its links resolve.

A ```python block runs as a script. A ```py block quotes the file named on the line above it, as in
`<!-- quotes: triton_ops/flags.py -->`, and may leave lines out with a line of `...`.
"""

import inspect
import operator
import re
import runpy

import pytest
from helpers import DEVICE, ROOT

import registry
import triton_ops

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page, language):
    """The code of each fenced block, and the line above the block."""
    text = page.read_text()
    return [
        (re.sub(f"(?m)^{found[1]}", "", found[3]), text[: found.start()].rstrip().rpartition("\n")[2])
        for found in FENCE.finditer(text)
        if found[2] == language
    ]


def prose(page):
    return FENCE.sub("", page.read_text())


def links(page):
    """The file and anchor of each link within the repository."""
    targets = re.findall(r"\]\(([^):]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    parts = (target.partition("#") for target in targets)
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def unindented(code):
    return "\n".join(line.strip() for line in code.strip().splitlines())


each_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


def with_examples():
    for page in PAGES:
        if examples := [code for code, _ in blocks(page, "python")]:
            needs_gpu = any("torch.cuda." in code for code in examples)
            yield pytest.param(examples, id=name_of(page), marks=[pytest.mark.gpu] if needs_gpu else [])


def run_example(source):
    """Also the parametrized tests that it defines, except for their skipped cases."""
    for name, function in runpy.run_path(str(source)).items():
        if name.startswith("test_"):
            (parametrize,) = function.pytestmark
            for param in parametrize.args[1]:
                if not param.marks:
                    function(*param.values)


@pytest.mark.parametrize("examples", list(with_examples()))
def test_examples_run(examples, tmp_path, monkeypatch):
    """In order and in one folder, since one may read a file that another wrote."""
    monkeypatch.chdir(tmp_path)
    for backend in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{backend}_SOCKET_IFNAME", "lo")
    for number, code in enumerate(examples):
        source = tmp_path / f"example_{number}.py"  # Triton reads a function's source from its file
        source.write_text(code.replace('"cuda"', repr(DEVICE)))
        with triton_ops.enabled(include=[]):  # routes nothing, and its end undoes an example's enable()
            run_example(source)


@each_page
def test_quotations_match_their_source(page):
    for code, above in blocks(page, "py"):
        named = re.fullmatch(r" *<!-- quotes: (\S+) -->", above)
        assert named, f"this block neither runs nor names its source:\n{code}"
        source = unindented((ROOT / named[1]).read_text())
        for part in re.split(r"(?m)^ *\.\.\.\n", code):
            assert unindented(part) in source


@each_page
def test_page_has_a_title(page):
    assert page.read_text().startswith("# ")
    assert len(re.findall(r"(?m)^# ", prose(page))) == 1


@each_page
def test_links_resolve(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), f"{name_of(path)} has no heading #{anchor}"


def test_the_readme_leads_to_every_page():
    reached = [ROOT / "README.md"]
    for page in reached:
        reached += {path for path, _ in links(page) if path in PAGES} - set(reached)
    assert set(reached) == set(PAGES)


def test_signatures_are_current():
    lines = [line for page in PAGES for code, _ in blocks(page, "text") for line in code.splitlines()]
    documented = [found for line in lines if (found := re.fullmatch(r"triton_ops\.([\w.]+)(\(.*\))", line))]
    assert documented
    for found in documented:
        parameters = inspect.signature(operator.attrgetter(found[1])(triton_ops)).parameters.values()
        plain = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        assert found[2].replace('"', "'") == str(plain), found[1]


def test_op_table_is_current():
    assert registry.table() in (DOCS / "reference/ops.md").read_text()


def test_the_catalog_has_every_public_op():
    entries = registry.CATALOG
    listed = {entry.name for entry in entries}
    listed |= {entry.name + "_" for entry in entries if entry.has_in_place}
    assert set(triton_ops.__all__) - listed == {
        "FallbackError",
        "flags",
        "pointwise",
        "rowwise",
        "report",
        "testing",
        "enable",
        "enabled",
        "disable",
    }


def test_the_gate_documents_its_public_names():
    text = (DOCS / "reference/gate.md").read_text()
    assert [name for name in triton_ops.testing.__all__ if f"`{name}" not in text] == []
