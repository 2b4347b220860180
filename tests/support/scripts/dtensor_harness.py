"""Runs the checks of dtensor_checks.py on ranks that meet over loopback, and compares with eager."""

import contextlib
import datetime
import functools
import importlib
import json
import sys
import traceback
from pathlib import Path

import interpreter
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import registry
import triton_ops as ours

SHAPE = (4, 5, 3)  # on 3 ranks: an empty shard, a short one, and even ones

CHECKS = {1: {}, 2: {}, 3: {}, 4: {}}
"""By the number of ranks, then by name."""


def on_ranks(*counts):
    def register(check):
        for count in counts:
            CHECKS[count][check.__name__.removeprefix("check_")] = check
        return check

    return register


class Eager:
    vector_norm, linear_recurrence = map(staticmethod, (torch.linalg.vector_norm, registry.SCANS[-1].eager))

    def __getattr__(self, name):
        fused = {entry.name: entry.eager for entry in registry.FUSED}
        return fused.get(name) or getattr(functional if hasattr(functional, name) else torch, name)


def rand(*shape, dtype=torch.float64):
    return torch.randn(shape or SHAPE).to(DEVICE, dtype)


def indices(size, *shape):
    return torch.randint(size, shape).to(DEVICE)


def spread(x, *placements, mesh=None):
    """A dim that x lacks is replicated."""
    placements = [Replicate() if getattr(each, "dim", -1) >= x.ndim else each for each in placements]
    return distribute_tensor(x.detach().clone(), mesh or MESH, placements, src_data_rank=None)


class Traffic(TorchDispatchMode):
    """The collectives, each with the number of elements that this rank puts in."""

    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in function.namespace and any(x in function.__name__ for x in ("all_", "scatter", "cast")):
            self.sent.append((function.__name__.split(".")[0].removesuffix("_into_tensor"), args[0].numel()))
        return function(*args, **(kwargs or {}))


def compare(call, inputs, sharded, wrap=lambda f: f, reference=Eager(), **tolerances):  # noqa: B008
    """Values and gradients against eager on whole tensors. Gives the traffic forward and backward."""

    def run(function, tensors, like):
        leaves = [x.requires_grad_() for x in tensors if x.is_floating_point()]
        with Traffic() if watched else contextlib.nullcontext() as forward:
            results = tree_leaves(function(*tensors))
        floats = [y for y in results if y.requires_grad]
        torch.manual_seed(1)
        seeds = [like(rand(y.numel(), dtype=y.dtype).view(y.shape), y) for y in floats]
        with Traffic() if watched else contextlib.nullcontext() as backward:
            gradients = torch.autograd.grad(floats, leaves, seeds) if floats else ()
        return [*results, *gradients], watched and (forward.sent, backward.sent)

    function = wrap(plain := functools.partial(call, ours))
    watched = function is plain
    expected, _ = run(functools.partial(call, reference), inputs, lambda seed, _: seed)
    found, traffic = run(function, sharded, lambda seed, y: spread(seed, *y.placements, mesh=y.device_mesh))
    torch.testing.assert_close([x.full_tensor() for x in found], expected, **tolerances)
    return traffic


def _rank(rank, device, ranks, folder, checks):
    global DEVICE, MESH
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo", f"file://{folder}/store", timeout, ranks, rank
    )
    DEVICE, MESH = device, init_device_mesh(device, (ranks,))
    ours.flags.allow_fallback = False
    outcomes = {}
    for name in checks:
        torch.manual_seed(0)
        try:
            CHECKS[ranks][name]()
            outcomes[name] = ours.report(reset=True).kernel_calls
        except BaseException:
            outcomes[name] = traceback.format_exc()
            ours.report(reset=True)
        Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


def main():
    device, ranks, folder, *checks = sys.argv[1:]
    arguments = device, int(ranks), folder, checks
    if device == "cpu":
        interpreter.speed_up()
        importlib.import_module("torch._inductor.compile_fx")  # once, and not in each rank
    torch.multiprocessing.start_processes(_rank, arguments, int(ranks), start_method="fork")
