"""A rowwise function as a graph of our pointwise ops and reductions, and the graph of its gradients.

A value *varies* if it has an element for each position of the row. Otherwise it has one for the whole row.
"""

import functools
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from triton_ops.library.derivatives import needs_of
from triton_ops.library.register import REGISTERED
from triton_ops.ops.pointwise.base.op import PointwiseOp
from triton_ops.ops.pointwise.base.promotion import predicate
from triton_ops.ops.pointwise.gradient.trace import Term, parts_of, where

REDUCTIONS = ("sum", "amax")
ONLY_MASKS = "&, |, ^ and ~ take comparisons and bool inputs: other values are floats, which have no bits"
LENGTH, INVERSE_LENGTH = Term("length"), Term("inverse_length")


class Node(NamedTuple):
    op: str  # a pointwise op, a reduction, "input", "constant", "length" or "inverse_length"
    args: tuple[int, ...]
    varies: bool
    detail: Any = None  # an input's position, or a constant's value in hex


class Graph(NamedTuple):
    nodes: tuple[Node, ...]
    """The inputs come first, and each node after its arguments."""
    results: tuple[int, ...]

    def needed_for(self, wanted: Collection[int], known: Collection[int] = ()) -> list[int]:
        """The nodes that must be worked out, in order."""
        needed = set(wanted)
        for k in reversed(range(len(self.nodes))):
            if k in needed and k not in known:
                needed.update(self.nodes[k].args)
        return [k for k in sorted(needed) if k not in known and self.nodes[k].op != "input"]

    def stages(self) -> list[list[int]]:
        """The reductions, in groups of one kind that need only those of earlier groups."""
        depths, groups = dict[int, int](), dict[tuple[int, str], list[int]]()
        for k in self.needed_for(self.results):
            node = self.nodes[k]
            depths[k] = max((depths.get(each, 0) for each in node.args), default=0) + (node.op in REDUCTIONS)
            if node.op in REDUCTIONS:
                groups.setdefault((depths[k], node.op), []).append(k)
        return [groups[key] for key in sorted(groups)]


def pointwise_op(name: str) -> PointwiseOp | None:
    op = REGISTERED[name].op if name in REGISTERED else None
    return op if isinstance(op, PointwiseOp) else None


def gives_truth(name: str) -> bool:
    op = pointwise_op(name)
    return op is not None and (op.types is predicate or name.startswith(("logical_", "is")))


class _Builder:
    """A term whose source is a position stands for that node. Equal nodes are made once."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = list(nodes)
        self._places = {node: k for k, node in enumerate(nodes)}
        self._seen: dict[int, tuple[Term, int]] = {}

    def node(self, op: str, *args: int, detail: Any = None, varies: bool = False) -> int:
        varies = varies or (op not in REDUCTIONS and any(self.nodes[each].varies for each in args))
        if (node := Node(op, args, varies, detail)) not in self._places:
            self._places[node] = len(self.nodes)
            self.nodes.append(node)
        return self._places[node]

    def add(self, term: Any) -> int:
        if not isinstance(term, Term):
            return self.node("constant", detail=float(term).hex())
        if id(term) not in self._seen:
            self._seen[id(term)] = term, self._add_new(*parts_of(term))
        return self._seen[id(term)][1]

    def _add_new(self, source: str | int, operands: Sequence[Any]) -> int:
        if isinstance(source, int):
            return source
        args = list(map(self.add, operands))
        if source in REDUCTIONS and not self.nodes[args[0]].varies:
            return self.node("mul", args[0], self.add(LENGTH)) if source == "sum" else args[0]
        if source == "where" and not gives_truth(self.nodes[args[0]].op):
            args[0] = self.node("ne", args[0], self.add(0))
        return self.node(source, *args)


def _inputs(varying: Sequence[bool]) -> list[Node]:
    return [Node("input", (), varies, k) for k, varies in enumerate(varying)]


def graph_of(outputs: Sequence[Any], varying: Sequence[bool]) -> Graph:
    """Of terms on the inputs' positions."""
    builder = _Builder(_inputs(varying))
    results = tuple(map(builder.add, outputs))
    return Graph(tuple(builder.nodes), results)


def _share(node: Node, at: int, operand: int, g: Term, nodes: Sequence[Node]) -> Any:
    """Of the node's gradient, for one of its arguments."""
    if node.op == "sum":
        return g
    if node.op == "amax":  # ties share it evenly
        is_top = where(Term(node.args[0]) == Term(at), 1, 0)
        return is_top * (g / Term("sum", is_top))
    op: Any = pointwise_op(node.op)
    if not (formula := op.derivatives and op.derivatives.grads[operand]):
        return 0
    given = (float.fromhex(nodes[k].detail) if nodes[k].op == "constant" else Term(k) for k in node.args)
    named = dict(zip(op.operands, given)) | {param.name: param.default for param in op.params}
    return formula.__wrapped__(g, *((named | {"out": Term(at)})[name] for name in needs_of(formula)))


def gradient_graph(
    outputs: Sequence[Any], varying: Sequence[bool], incoming: Sequence[bool], wanted: Sequence[int]
) -> Graph:
    """Its inputs are the function's, and then the gradients of those outputs that have one `incoming`."""
    forward = graph_of(outputs, varying)
    seeded = [k for k, flag in enumerate(incoming) if flag]
    builder = _Builder(_inputs([*varying, *(forward.nodes[forward.results[k]].varies for k in seeded)]))
    results, nodes = list(map(builder.add, outputs)), builder.nodes
    live = set(wanted)
    for k, node in enumerate(nodes):
        live |= {k} if live.intersection(node.args) else set()
    # For each node, the terms of its gradient, and those that are yet to be summed along the row.
    shares: dict[int, tuple[list[Term], list[Term]]] = {k: ([], []) for k in range(len(nodes))}
    for position, k in enumerate(seeded, len(varying)):
        shares[results[k]][0].append(Term(position))

    def gradient(k: int) -> Any:
        own, spread = shares[k]
        terms = [*own, Term("sum", functools.reduce(operator.add, spread))] if spread else own
        return Term(builder.add(functools.reduce(operator.add, terms))) if terms else 0

    for k in sorted(live.difference(range(len(varying))), reverse=True):
        node, g = nodes[k], gradient(k)
        for operand, arg in enumerate(node.args if isinstance(g, Term) else ()):
            if arg in live and isinstance(share := _share(node, k, operand, g, nodes), Term):
                shares[arg][node.varies and not nodes[arg].varies].append(share)
    gradients = tuple(builder.add(gradient(k)) for k in wanted)
    return Graph(tuple(nodes), gradients)
