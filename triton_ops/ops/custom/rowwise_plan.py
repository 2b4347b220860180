"""Plans a graph on the normalizing kernel.

A row that one program holds takes one launch. A longer one takes a launch for each stage of reductions, which
works out again what it needs from the inputs. The last also writes the outputs.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from triton_ops import dtypes
from triton_ops.iterator import Ints, Layout, with_size
from triton_ops.kernels.normalize import plan as normalize_plan, program
from triton_ops.kernels.normalize.args import Roles
from triton_ops.kernels.normalize.problem import Problem
from triton_ops.kernels.normalize.program import Instruction, Program
from triton_ops.library import Output
from triton_ops.library.op import Schedule, contiguous_layout, spec_of
from triton_ops.ops.custom.graph import REDUCTIONS, Graph, pointwise_op
from triton_ops.ops.pointwise.base.arguments import slot_for
from triton_ops.ops.pointwise.gradient.fused import scalar_defaults
from triton_ops.runtime.launch import OperandSpec, Stages, sm_count
from triton_ops.sizes import double_bits

Places = dict[int, int]
"""From nodes to the positions of the plan's operands that hold them."""


@dataclass
class _Code:
    """Instructions on a list of values that starts with the `known` nodes."""

    graph: Graph
    wide: torch.dtype
    half_result: bool
    known: Sequence[int]
    instructions: list[Instruction] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.places, self._count = {k: place for place, k in enumerate(self.known)}, len(self.known)

    def _add(self, op: str, detail: Any, varies: bool = False, results: int = 1) -> int:
        self.instructions.append(Instruction(op, detail, varies))
        self._count += results
        return self._count - results

    def work_out(self, wanted: Sequence[int]) -> tuple[int, ...]:
        """Reductions among them must be one stage. Gives their places."""
        reductions = [k for k in wanted if self.graph.nodes[k].op in REDUCTIONS and k not in self.places]
        for k in self.graph.needed_for(wanted, self.places):
            if k not in reductions:
                self.places[k] = self._instruction(k)
        if reductions:
            picks = tuple(self.places[self.graph.nodes[k].args[0]] for k in reductions)
            first = self._add(self.graph.nodes[reductions[0]].op, picks, results=len(picks))
            self.places |= {k: place for place, k in enumerate(reductions, first)}
        return tuple(self.places[k] for k in wanted)

    def _instruction(self, k: int) -> int:
        node = self.graph.nodes[k]
        if not (op := pointwise_op(node.op)):
            return self._add(node.op, node.detail and double_bits(float.fromhex(node.detail)))
        real, truth = (torch.empty(1, dtype=dtype, device="meta") for dtype in (self.wide, torch.bool))
        params = {param.name: param.default for param in op.params}
        types = op.types(*(truth if name == "condition" else real for name in op.operands), **params)
        defaults = (self._add("constant", double_bits(each)) for each in scalar_defaults(op))
        step = op.step(
            [*(self.places[each] for each in node.args), *defaults], types, params, self.half_result
        )
        return self._add("step", step._replace(takes_scalars=False), node.varies)


@dataclass
class _Planner:
    graph: Graph
    specs: list[OperandSpec]
    shape: Ints
    dim: int
    wide: torch.dtype
    half_result: bool
    num_sms: int

    def _roles_of(self, known: Places) -> list[Places]:
        """The streamed, the given and the weights. The kernel needs a streamed one for its shape."""
        varying = {k: at for k, at in known.items() if self.graph.nodes[k].varies}
        lanes = [k for k in range(len(self.shape)) if k != self.dim]

        def is_shared(at: int) -> bool:
            return not any(self.specs[at].layout.broadcast_to(self.shape)[k] for k in lanes)

        streamed = {k: at for k, at in varying.items() if not is_shared(at)} or dict(
            [next(iter(varying.items()))]
        )
        given = {k: at for k, at in known.items() if k not in varying}
        return [streamed, given, {k: at for k, at in varying.items() if k not in streamed}]

    def problem(
        self, known: Places, stages: Sequence[Sequence[int]], outputs: Sequence[Sequence[tuple[int, int]]]
    ) -> tuple[Problem, tuple[int, ...]]:
        """With its operands. `outputs` are the results, stats and sums, each a node and its operand."""
        reduced = [k for stage in stages for k in stage]
        wanted = [k for kind in outputs for k, _ in kind]
        used = {arg for k in self.graph.needed_for(wanted, known) for arg in self.graph.nodes[k].args}
        first = next(k for k in known if self.graph.nodes[k].varies and not self.specs[known[k]].is_number)
        used |= {*wanted, *([] if any(self.graph.nodes[k].varies for k in used & known.keys()) else [first])}
        inputs = self._roles_of({k: at for k, at in known.items() if k in used})
        order = [k for role in inputs for k in role]
        before = _Code(self.graph, self.wide, self.half_result, order)
        state = tuple(place for stage in stages for place in before.work_out(stage))
        after = _Code(self.graph, self.wide, self.half_result, order + reduced)
        picks = [after.work_out([k for k, _ in kind]) for kind in outputs]
        code = Program(tuple(before.instructions), state, tuple(after.instructions), *picks)
        takes_maxima = bool(reduced) and self.graph.nodes[reduced[-1]].op == "amax"
        places = (
            *(at for kind in outputs for _, at in kind),
            *(at for role in inputs for at in role.values()),
        )
        specs = [self.specs[at] for at in places]
        lead = len(wanted)
        specs[lead] = specs[lead]._replace(
            layout=Layout(self.shape, specs[lead].layout.broadcast_to(self.shape))
        )
        roles = Roles._make(map(len, (*outputs, (), *inputs, ())))
        # A value must equal the maximum that it set, which it would not if its product went into `x - peak`.
        contracts = all(node.op != "amax" for node in self.graph.nodes)
        normalizer = program.normalizer(code, takes_maxima)._replace(
            contracts=contracts, costly=roles.streamed > 2
        )
        return Problem(
            normalizer, roles, tuple(specs), (self.dim,), self.wide, self.shape[self.dim], self.num_sms
        ), places


def plan(
    graph: Graph,
    operands: Mapping[int, Tensor],
    targets: Sequence[Output],
    outputs: Sequence[tuple[int, bool]],
    shape: Ints,
    dim: int,
    wide: torch.dtype,
) -> Schedule:
    """The `operands` are the graph's inputs, by their positions in the call.

    For each of its results, `outputs` has its target's position, and whether that sums over the rows.
    """
    device = targets[0].device
    found, slots = zip(*(slot_for(x, at, wide, device) for at, x in operands.items()))
    specs = [
        *map(spec_of, targets),
        *(x if x.dtype.is_floating_point else x._replace(computed_as=wide) for x in found),
    ]
    known = {k: len(targets) + k for k in range(len(operands))}
    kinds: list[list[tuple[int, int]]] = [[], [], []]
    for k, (at, is_sum) in zip(graph.results, outputs):
        is_whole = is_sum or graph.nodes[k].varies or targets[at].layout.shape[dim] != 1
        kinds[2 if is_sum else 0 if is_whole else 1].append((k, at))
    half_result = all(targets[at].dtype in dtypes.HALVES for at, _ in outputs)
    planner, stages = _Planner(graph, specs, shape, dim, wide, half_result, sm_count(device)), graph.stages()

    launches, scratch = [planner.problem(known, stages, kinds)], list[tuple[int, torch.dtype]]()
    if stages[1:] and not normalize_plan.holds_whole_lines(launches[0][0]):
        launches, by_row = [], contiguous_layout(with_size(shape, dim, 1))
        for stage in stages[:-1]:
            stats = [(k, place) for place, k in enumerate(stage, len(specs))]
            specs += [OperandSpec(by_row, wide, wide, aligned=True)] * len(stage)
            scratch += [(math.prod(by_row.shape), wide)] * len(stage)
            launches.append(planner.problem(known, [stage], [[], stats, []]))
            known |= dict(stats)
        launches.append(planner.problem(known, stages[-1:], kinds))
    steps = tuple((normalize_plan.plan(problem), places) for problem, places in launches)
    return Schedule(Stages(steps, tuple(scratch), steps[-1][0].path), slots)
