"""Looks for races between programs or launches."""

import torch
from helpers import DEVICE, rand

from triton_ops._compat.device import stall_device


def assert_repeatable_under_stress(calls, rounds):
    """On two streams and from a graph, while matrix products compete for the SMs."""
    expected = [call() for call in calls]
    wrong, matrix = torch.zeros(3, dtype=torch.bool, device=DEVICE), rand(4096, 4096, dtype=torch.bfloat16)

    def round_of_calls(slot):
        for call, result in zip(calls, expected):
            wrong[slot] |= (call() != result).any()

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        round_of_calls(2)
    jobs = [lambda: round_of_calls(0), lambda: round_of_calls(1), graph.replay, lambda: matrix @ matrix]
    streams = [torch.cuda.Stream(priority=-(position % 2)) for position in range(len(jobs))]
    torch.cuda.synchronize()
    for turn in range(rounds):
        for stream, job in zip(streams, jobs):
            with torch.cuda.stream(stream):
                if turn % 50 == 0:  # lets work pile up, so that the streams really overlap
                    stall_device(100_000_000)
                job()
    torch.cuda.synchronize()
    assert not wrong.any()
