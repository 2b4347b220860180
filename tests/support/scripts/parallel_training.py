"""Trains a small model under DDP and FSDP, in eager and under enable(): parallel_training.py DEVICE RANKS FOLDER."""

import contextlib
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import triton_ops

device, ranks, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]


def sharded(model):
    mesh = init_device_mesh(device, (ranks,))
    for module in (model[1], model):
        fully_shard(module, mesh=mesh)
    return model


WRAPPERS = {"DDP": nn.parallel.DistributedDataParallel, "fully_shard": sharded}
if device == "cuda":
    WRAPPERS["FSDP"] = lambda model: FullyShardedDataParallel(model, use_orig_params=True)


def losses(wrap, setting, rank):
    torch.manual_seed(0)
    layers = nn.Embedding(12, 8), nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 12)
    ids, found = torch.randint(12, (ranks, 24), device=device)[rank], []
    with setting:
        model = wrap(nn.Sequential(*layers).to(device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for _ in range(3):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(ids), ids)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            found.append(loss.item())
    return found


def run(rank):
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    for name, wrap in WRAPPERS.items():
        routed = triton_ops.enabled(route="auto" if device == "cuda" else "all")
        eager, ours = (losses(wrap, setting, rank) for setting in (contextlib.nullcontext(), routed))
        torch.testing.assert_close(ours, eager, rtol=1e-5, atol=0)
        assert ours[-1] < ours[0] and triton_ops.report(reset=True).kernel_calls >= 18, name
    dist.destroy_process_group()


if ranks == 1:
    run(0)
else:
    torch.multiprocessing.start_processes(run, nprocs=ranks, start_method="fork")
