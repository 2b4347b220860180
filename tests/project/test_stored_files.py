"""What an earlier release wrote still works. stored/README.md says how the files were made."""

import json
import re
from pathlib import Path

import pytest
import stored_models
import torch
from helpers import DEVICE
from torch.export.passes import move_to_device_pass

import triton_ops
from triton_ops.__main__ import _main

STORED = Path(__file__).with_name("stored")


@pytest.mark.long
def test_recorded_calls_open_whole_and_pass(capsys):
    path = STORED / "calls.jsonl"
    assert {json.loads(line)["version"] for line in path.read_text().splitlines()} == {1}
    assert _main(["check", str(path)]) == 0
    printed = capsys.readouterr().out
    views = int(re.search(r"(\d+) view\(s\)", printed)[1])
    passed, not_covered = re.search(r"(\d+) passed, 0 failed(?:, (\d+) not covered)?\n$", printed).groups("0")
    assert views + int(passed) + int(not_covered) == len(path.read_text().splitlines())
    assert int(passed) >= 75, "the release that wrote the file checked this many"


@pytest.mark.parametrize(
    ("model", "rows", "some_ops"),
    [
        ("forward", 7, "silu cat cumsum vector_norm layer_norm topk unfold"),
        ("gradients", 4, "_derivative _adjoint_recurrence _norm_slope _layer_norm_backward _scatter fold"),
    ],
    ids=["forward", "gradients"],
)
def test_exported_programs_load_and_are_right(model, rows, some_ops):
    program = torch.export.load(STORED / f"{model}.pt2")
    named = {str(node.target).rpartition(".")[0] for node in program.graph.nodes}
    assert named >= {f"triton_ops.{name}" for name in some_ops.split()}
    if DEVICE != "cpu":
        program = move_to_device_pass(program, "cuda:0")
    x, weight, index = stored_models.inputs(rows, DEVICE)
    found = program.module()(x, weight, index)
    assert triton_ops.report().kernel_calls
    exact = getattr(stored_models, model)(stored_models.Eager(), x.double(), weight.double(), index)
    torch.testing.assert_close(list(found), [each.float() for each in exact])


def test_every_released_schema_is_registered_unchanged():
    def registered(schema):
        name, _, overload = schema.partition("(")[0].partition(".")
        handle = getattr(getattr(torch.ops.triton_ops, name, None), overload or "default", None)
        return None if handle is None else str(handle._schema).removeprefix("triton_ops::")

    released = (STORED / "schemas.txt").read_text().splitlines()
    assert released and list(map(registered, released)) == released
