"""An op's declaration: what its schema can say, and what it must not leave out."""

import pytest
import torch
import triton.language as tl
from helpers import DEVICE, assert_same, rand, tensor

import triton_ops
from triton_ops._compat.language import jit
from triton_ops.library import Gate, Op, Output, register
from triton_ops.library.dtensor.rule import ShardingRule
from triton_ops.library.gate import EXACT
from triton_ops.library.op import Schedule, contiguous_layout
from triton_ops.library.schema import REQUIRED, parse
from triton_ops.runtime.launch import KernelArg, Launch, Path, pointer
from triton_ops.runtime.plan import Input, Number

FACTS = {"aten": (), "autocast": None, "gate": Gate(EXACT)}


@jit
def tally_kernel(operands):
    """The operands are the output, the running total, a start, and the terms."""
    total = operands[2].to(tl.float32)
    for k in tl.static_range(3, len(operands)):
        total += tl.load(operands[k])
    tl.store(operands[0], total)
    tl.store(operands[1], tl.load(operands[1]) + total)


def tally_in_torch(self, others, running, start, generator=None):
    total = sum(x for x in (self, *others) if x is not None) + start
    running.add_(total)
    return total


class Tally(Op):
    def meta(self, values, outs):
        return (Output(contiguous_layout(values[0].shape), values[0].dtype, values[0].device),)

    def plan(self, values, targets):
        running = len(self.operands) - 1
        terms = [k for k in range(running) if values[k] is not None]
        floats = pointer(torch.float32)
        operands = (floats, floats, KernelArg("i64"), *(floats for _ in terms))
        slots = [Input(running), Number(running + 1, "int"), *map(Input, terms)]
        return Schedule(Launch(tally_kernel, 1, 1, (operands,), Path("tally", 32)), slots)

    def sharding_rule(self, values):
        return ShardingRule()


SCHEMA = "tally(Tensor self, Tensor?[] others, Scalar start, Tensor(m!) running, *, Generator? generator=None) -> Tensor"
register(Tally(schema=SCHEMA, formula=tally_in_torch, composite=True, **FACTS), "declared")
tally = torch.ops.declared.tally.default


def test_a_schema_is_read_whole():
    schema = parse(
        "f.g(Tensor x, int[2] k=[1, 2], Tensor(a!)? y=None, *, str s='a, b') -> (Tensor p, Tensor q)"
    )
    assert (schema.name, schema.overload_name, schema.outputs) == ("f", "g", ("p", "q"))
    assert [each[:5] for each in schema.arguments] == [
        ("x", "Tensor", REQUIRED, False, False),
        ("k", "int[2]", [1, 2], False, False),
        ("y", "Tensor?", None, False, True),
        ("s", "str", "a, b", True, False),
    ]


@pytest.mark.parametrize(
    "text", ["f(Tensor x)", "f(Tensor x) -> int", "f(Tensor) -> Tensor", "f(Tensor x y) -> Tensor"]
)
def test_a_bad_schema_is_refused(text):
    with pytest.raises(ValueError, match="cannot read"):
        parse(text)


@pytest.mark.parametrize("missing", [*FACTS, "formula", "composite"])
def test_a_missing_fact_is_an_error(missing):
    facts = {"schema": SCHEMA, "formula": tally_in_torch, "composite": True, **FACTS}
    del facts[missing]
    with pytest.raises(TypeError, match=missing):
        Tally(**facts)


def test_a_missing_sharding_rule_is_an_error():
    unsharded = type("Unsharded", (Op,), {"meta": Tally.meta, "plan": Tally.plan})
    with pytest.raises(TypeError, match="sharding_rule"):
        unsharded(schema=SCHEMA, formula=tally_in_torch, composite=True, **FACTS)


def test_a_list_with_gaps_a_written_operand_and_a_generator():
    running = tensor([0.0])
    for turn, seed in enumerate((100, 200), 1):
        generator = torch.Generator(DEVICE).manual_seed(seed)
        found = tally(tensor([1.0]), [None, tensor([2.0]), tensor([4.0])], seed, running, generator=generator)
        assert found.item() == seed + 7 and running._version == turn
    assert tally(tensor([1.0]), [tensor([2.0]), None], 0, running).item() == 3
    assert running.item() == 317 and triton_ops.report().kernel_calls == 3


def test_a_written_operand_shares_no_memory():
    x = rand(1)
    with pytest.raises(RuntimeError, match="single memory location"):
        tally(rand(1), [x], 0, x)


def test_a_written_operand_is_written_when_compiled(fresh_compiler):
    running = tensor([1.0])
    compiled = torch.compile(lambda x, y: tally(x, [None, x], 0, y) * 2, backend="aot_eager", fullgraph=True)
    assert_same((compiled(tensor([3.0]), running), running), (tensor([12.0]), tensor([7.0])))
