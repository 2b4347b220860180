"""The models behind tests/project/stored/. As a script, writes those files into a folder.

Each model takes a namespace: `triton_ops` to write a file, and `Eager()` for the values that it must give.
"""

import sys
from pathlib import Path

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import triton_ops


class Eager:
    vector_norm = staticmethod(torch.linalg.vector_norm)

    @staticmethod
    def linear_recurrence(a, b, dim):
        states = [torch.zeros_like(b.select(dim, 0))]
        for factor, term in zip(a.unbind(dim), b.unbind(dim)):
            states.append(factor * states[-1] + term)
        return torch.stack(states[1:], dim)

    @staticmethod
    def total_norm(tensors, p):
        return torch.linalg.vector_norm(torch.cat([x.flatten() for x in tensors]), p)

    def __getattr__(self, name):
        return getattr(functional if hasattr(functional, name) else torch, name)


def inputs(rows=4, device="cpu"):
    x, weight = torch.randn(6, rows, device=device).t(), torch.randn(6, device=device)
    return x, weight, torch.randint(6, (rows, 3), device=device)


def forward(ns, x, weight, index):
    """Ops of every family."""
    return (
        ns.add(ns.mul(ns.silu(x), weight), 0.1, alpha=2),
        ns.where(ns.lt(x, 0), ns.tanh(x), ns.div(x, 3)),
        ns.pad(ns.flip(ns.cat([x, x], 1), [0]), [1, 2]),
        ns.cumsum(x, 0),
        ns.logcumsumexp(x, 1),
        ns.cummax(x, 1)[0],
        ns.linear_recurrence(ns.sigmoid(x), x, 1),
        ns.sum(x, 0),
        ns.max(x, 1)[0],
        ns.logsumexp(x, 1),
        ns.vector_norm(x, 2.3, 1),
        ns.total_norm([x, weight], 2.0),
        ns.softmax(x, 1),
        ns.layer_norm(x, [6], weight),
        ns.rms_norm(x, [6], weight),
        ns.scatter_add(x, 1, index, ns.gather(x, 1, index)),
        ns.topk(x, 2)[0],
        ns.unfold(x.reshape(-1, 1, 2, 3), 2),
    )


def gradients(ns, x, weight, index):
    """The backward pass names the private ops."""
    leaves = [each.detach().requires_grad_() for each in (x, weight)]
    results = forward(ns, *leaves, index)
    return torch.autograd.grad(results, leaves, [result.detach() for result in results])


class _Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, weight, index):
        return self.function(x, weight, index)


def _save(function, path, **options):
    program = torch.export.export(_Module(function), inputs(), **options)
    for node in program.graph.nodes:  # these are most of the file, and hold the writer's paths
        for key in ("stack_trace", "nn_module_stack", "torch_fn", "from_node"):
            node.meta.pop(key, None)
    torch.export.save(program, path)


def write(folder):
    torch.manual_seed(0)
    rows = {0: torch.export.Dim("rows", min=2)}
    _save(lambda *xs: forward(triton_ops, *xs), folder / "forward.pt2", dynamic_shapes=(rows, None, rows))
    _save(make_fx(lambda *xs: gradients(triton_ops, *xs))(*inputs()), folder / "gradients.pt2")
    example = inputs()
    with triton_ops.testing.record(folder / "calls.jsonl", source="stored"):
        gradients(triton_ops, *example)
        leaf = example[0].detach().requires_grad_()
        hidden = functional.layer_norm(functional.silu(leaf * example[1]), [6]).softmax(1)
        hidden.cumsum(0).masked_fill(leaf > 0, -torch.inf).to(torch.bfloat16).amax(1).sum().backward()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
