"""python -m triton_ops, and recorded calls as pytest parameters."""

import json
import re
import shlex
from xml.etree import ElementTree

import pytest
import torch
from helpers import DEVICE, ROOT, rand, run_python

import triton_ops
from triton_ops.__main__ import _main
from triton_ops.runtime import executor
from triton_ops.testing import CallFileError, pytest_params, record
from triton_ops.testing.commands import bench
from triton_ops.testing.recorded import replay

X = {"shape": [4, 6], "stride": [1, 4], "offset": 0, "dtype": "float64"}
SCALED = {"source": "model/fwd", "op": "aten.mul.Tensor", "args": [X, 0.1], "count": 7}
NEGATED = {"op": "aten.neg.default", "args": [X]}
UNKNOWN = {"op": "aten.mm.default", "args": [X, X]}
INVALID = {"op": "aten.add.Tensor", "args": [X, {"shape": [5], "dtype": "float64"}]}


@pytest.fixture
def write(tmp_path):
    def writing(*calls):
        (path := tmp_path / "my calls.jsonl").write_text("".join(json.dumps(call) + "\n" for call in calls))
        return str(path)

    return writing


@pytest.fixture
def scalars_cut(fresh_plans, monkeypatch):
    bits = executor.double_bits
    monkeypatch.setattr(executor, "double_bits", lambda number: bits(torch.tensor(number).item()))


@pytest.mark.xdist_group("memory")
@pytest.mark.long
def test_the_built_in_cases_pass_in_a_mode_of_their_own_choice():
    done = run_python("-m", "triton_ops", "check", TRITON_INTERPRET=None)
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("speed-up" if DEVICE == "cuda" else "interpreter") in done.stdout
    assert done.stdout.endswith(" passed, 0 failed\n")


@pytest.mark.parametrize("call", pytest_params(ROOT / "perf/model_signatures.jsonl"))
def test_the_models_calls(call):
    call.check(max_elements=None if DEVICE == "cpu" else 1 << 22)


def test_a_failure_is_reported_everywhere_and_reproduces(write, scalars_cut, capsys, tmp_path):
    path, reports = write(NEGATED, UNKNOWN, SCALED), [tmp_path / "report.json", tmp_path / "report.xml"]
    assert _main(["check", path, "--seed", "5", "--json", str(reports[0]), "--junit", str(reports[1])]) == 1
    printed = capsys.readouterr().out
    assert "[1/2] ok " in printed and printed.endswith("1 passed, 1 failed, 1 not covered\n")
    assert "FAILED line 3 (model/fwd): aten.mul.Tensor(float64[4,6] by [1,4], 0.1)" in printed
    assert "Not covered (no such op in triton_ops):\n    aten.mm.default" in printed

    report = json.loads(reports[0].read_text())
    assert not report["ok"] and report["summary"] == {
        "passed": 1,
        "failed": 1,
        "refused": 0,
        "not_covered": 1,
    }
    passed, _, failed = report["calls"]
    assert passed["gradients"] and failed["count"] == 7 and "the worst is at [" in failed["message"]
    suite = ElementTree.parse(reports[1]).find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["3", "1", "0", "1"]
    assert failed["reproduce"] in suite.find("testcase/failure").text and failed["reproduce"] in printed

    assert _main(shlex.split(failed["reproduce"])[3:]) == 1
    again = capsys.readouterr().out
    assert failed["message"] in again and again.endswith("0 passed, 1 failed\n")


def test_special_values_are_mixed_in(write, monkeypatch, capsys):
    overload = replay.OVERLOADS["triton_ops.neg.default"]
    monkeypatch.setattr(overload, "handle", lambda x, neg=overload.handle: neg(x.nan_to_num()))
    assert _main(["check", write({"op": "aten.neg", "args": [{"shape": [500], "dtype": "float32"}]})]) == 1
    assert "among special values" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("calls", "status", "words"),
    [
        ([NEGATED, UNKNOWN], 0, "1 passed, 0 failed, 1 not covered"),
        ([UNKNOWN], 1, "Nothing was checked"),
        ([], 1, "Nothing was checked"),
        ([NEGATED, INVALID], 1, "invalid call: triton_ops.add: shapes [4, 6] and [5] do not broadcast"),
        ([NEGATED, {"op": "aten.neg", "args": [{"shape": [2] * 50, "dtype": "int8"}]}], 1, "too large"),
        ([NEGATED, {"op": 1}], 2, 'line 2: "op" must be a string'),
    ],
)
def test_exit_status(write, capsys, tmp_path, calls, status, words):
    assert _main(["check", write(*calls), "--junit", str(tmp_path / "report.xml")]) == status
    assert words in "".join(capsys.readouterr())
    if status < 2:
        assert ElementTree.parse(tmp_path / "report.xml").find("testsuite").get("errors") == str(status)


def test_little_memory_shrinks_a_call_or_refuses_it(write, monkeypatch, capsys):
    path = write({"op": "aten.neg", "args": [{"shape": [100, 100], "dtype": "float32"}]})
    monkeypatch.setattr(replay, "_free_bytes", lambda: 200_000)
    assert _main(["check", path]) == 0 and "1 call(s) were checked on shrunk" in capsys.readouterr().out
    monkeypatch.setattr(replay, "_free_bytes", lambda: 100)
    assert _main(["check", path]) == 1 and "too large" in capsys.readouterr().out


def test_a_size_that_cannot_fit_is_refused_at_once(write, capsys, tmp_path):
    path = write(NEGATED, {"op": "aten.neg", "args": [{"shape": [2**22, 2**22], "dtype": "float32"}]})
    assert _main(["check", path, "--max-elements", str(2**40), "--json", str(tmp_path / "report")]) == 2
    printed = capsys.readouterr()
    assert re.search(r"too large for line 2: .* 1,099,511,627,776 elements, and [\d,]+ fit", printed.err)
    assert not printed.out and not (tmp_path / "report").exists()
    with pytest.raises(RuntimeError, match="line 2: too large"):
        pytest_params(path)[1].values[0].check(max_elements=2**40)
    assert _main(["check", path, "--max-elements", str(2**40), "--line", "1"]) == 0


def test_a_misspelt_op_fails_everywhere(write, capsys):
    path = write(NEGATED, {"op": "aten.ad.Tensor", "args": [X, X]})
    words = r"line 2: .*has no op aten\.ad\.Tensor; the nearest is aten\.add\.Tensor"
    assert _main(["check", path]) == 1
    printed = capsys.readouterr().out
    assert re.search(words, printed, re.DOTALL) and printed.endswith("1 passed, 0 failed, 1 refused\n")
    mistaken = pytest_params(path)[1]
    assert not mistaken.marks
    with pytest.raises(RuntimeError, match=words):
        mistaken.values[0].check()
    assert "refused" in bench.run_bench(replay.load(path)[1:])[0] and re.search(
        words, capsys.readouterr().out
    )


def test_views_are_left_out_of_the_skips(capsys, tmp_path):
    x, path, report = rand(4, 6), str(tmp_path / "calls.jsonl"), tmp_path / "report.json"
    with record(path):
        y = x.t().reshape(2, 12)[0].detach().expand(3, 12).unbind()[0].split(4)[0]
        y.view(2, 2).t_().unsqueeze_(0)
        x.mm(x.t()).resize_(100)
    assert _main(["check", path, "--json", str(report)]) == 0
    found, real = (
        json.loads(report.read_text()),
        ["aten.clone.default", "aten.mm.default", "aten.resize_.default"],
    )
    assert [call["op"] for call in found["calls"]] == real
    assert [each.id.partition("-")[2] for each in pytest_params(path)] == real
    assert found["views"] == len(replay.load(path)) - 3
    printed = capsys.readouterr().out
    assert f"{found['views']} view(s) move no data" in printed and printed.endswith(" 2 not covered\n")


def test_bad_options(write, capsys, tmp_path):
    path = write(NEGATED)
    for options, words in [
        ([str(tmp_path / "missing")], "cannot read"),
        ([str(tmp_path)], "cannot read"),
        ([path, "--line", "2"], "no call on line 2"),
        ([path, "--json", path], "would overwrite"),
        ([path, "--junit", str(tmp_path / "missing/report.xml")], "No such file"),
    ]:
        assert _main(["check", *options]) == 2
        assert words in capsys.readouterr().err


def test_names_stay_text(write, capsys, tmp_path):
    nasty = '\x1b[2J\x00\ud800\u202e\n</testcase>]]>&"'
    gelu = {"op": "aten.gelu", "args": [X], "kwargs": {"approximate": nasty}, "source": nasty}
    path = write({"op": nasty, "args": [nasty], "kwargs": {nasty: {"opaque": nasty}}, "source": nasty}, gelu)
    reports = ["--junit", str(tmp_path / "report.xml"), "--json", str(tmp_path / "report.json")]
    assert _main(["check", path, *reports]) == 1
    assert all(line.isprintable() for line in capsys.readouterr().out.split("\n"))
    cases = ElementTree.parse(tmp_path / "report.xml").findall("testsuite/testcase")
    assert [case.get("classname") for case in cases] == ['\\x1b[2J\\x00\\ud800\\u202e\\n</testcase>]]>&"'] * 2
    assert json.loads((tmp_path / "report.json").read_text())["calls"][0]["op"] == nasty


def test_pytest_params(write, scalars_cut):
    params = pytest_params(write(NEGATED, UNKNOWN, SCALED))
    assert [each.id for each in params] == [
        "line1-aten.neg.default",
        "line2-aten.mm.default",
        "line3-aten.mul.Tensor",
    ]
    assert [len(each.marks) for each in params] == [0, 1, 0]
    params[0].values[0].check()
    for each, words in zip(params[1:], ("not covered", "elements differ")):
        with pytest.raises(AssertionError, match=words):
            each.values[0].check()
    with pytest.raises(CallFileError, match="no call that triton_ops covers"):
        pytest_params(write(UNKNOWN))


def test_bench(write, capsys, tmp_path):
    status = _main(["bench", write(SCALED, UNKNOWN, NEGATED), "--json", str(tmp_path / "bench.json")])
    printed = capsys.readouterr()
    if DEVICE == "cpu":
        assert status == 2 and "needs a GPU" in printed.err
        return
    report = json.loads((tmp_path / "bench.json").read_text())
    scaled, negated = report["calls"]
    assert status == 0 and "aten.mm.default" in printed.out
    assert report["summary"]["ours_ms"] == pytest.approx((7 * scaled["ours_us"] + negated["ours_us"]) / 1000)


def test_info(capsys):
    with triton_ops.flags.override(force_int64_index=True):
        assert _main(["info"]) == 0
    shown = dict(map(str.strip, line.split(":", 1)) for line in capsys.readouterr().out.splitlines())
    assert shown["torch"] == torch.__version__ and shown["force_int64_index"] == "True"
    assert ("no GPU" in shown["device"]) != torch.cuda.is_available()


def test_the_gate_needs_no_test_package():
    code = (
        "import sys, triton_ops.testing; assert not {'pytest', 'hypothesis', 'expecttest'} & set(sys.modules)"
    )
    assert run_python("-c", code).returncode == 0
