"""Printed tables stay aligned, however long their names and values are."""

import json
import re

import pytest

from triton_ops import reporting
from triton_ops.__main__ import _main
from triton_ops.testing.commands import bench, check
from triton_ops.testing.recorded.calls import parse
from triton_ops.testing.recorded.replay import Replay

LONG = "a_name_that_is_a_good_deal_longer_than_any_column_could_expect"
X = {"shape": [3], "dtype": "int8"}


def replay(line, op="aten.neg", **fields):
    return Replay(parse(json.dumps({"op": op, "args": [X], **fields}), line))


def starts(lines, pattern):
    return {re.search(pattern, line).start() for line in lines}


def ends(lines, pattern):
    return {re.search(pattern, line).end() for line in lines}


@pytest.mark.parametrize("name", ["f", LONG])
def test_the_report(name):
    rows = reporting.Row(name, "interpreter", "dense", 10**12), reporting.Row("g", "aten", "dtype", 1)
    lines = str(reporting.Report(rows)).splitlines()[2:]
    assert len(starts(lines, "where|interpreter|aten")) == len(ends(lines, r"calls|\d+")) == 1
    assert len(starts(lines, "why|dense|dtype")) == 1


def test_the_progress_of_check(capsys):
    check.run_checks([replay(9), replay(10_000, "aten.ng")], check.Run(""))
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2 and len(starts(lines, "line")) == len(starts(lines, "aten")) == 1


def test_the_built_in_cases(capsys):
    cases = [replay(1, source=LONG), replay(2, "aten.bitwise_not", source="all bits")]
    check.run_checks(cases, check.Run("", thorough=False))
    lines = capsys.readouterr().out.splitlines()
    assert len(starts(lines, "inputs|a_name|all bits")) == len(starts(lines, "result|ok")) == 1
    assert len({line.rindex("  ") for line in lines}) == 1


def test_bench(monkeypatch, capsys):
    times = iter([(1.0, 2.0), (3e6, 4e6)])
    monkeypatch.setattr(bench, "wall_microseconds", lambda _: next(times))
    rows = bench.run_bench([replay(9), replay(10, "aten.abs", count=10**12), replay(100, "aten.ng")])
    lines = capsys.readouterr().out.splitlines()
    assert len(ends(lines, r"count|(?<= )\d+")) == len(ends(lines, r"speed-up|\dx|REFUSED")) == 1
    assert len(starts(lines, "call|line")) == len(starts(lines[1:], "aten")) == 1
    rows[0]["op"] = LONG
    assert len(set(map(len, bench.summary(rows).splitlines()[1:4]))) == 1


def test_info(capsys):
    _main(["info"])
    assert len(ends(capsys.readouterr().out.splitlines(), ": +")) == 1
