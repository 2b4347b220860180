"""Time the calls of perf/cases/layers.py under `enable()`, in eager and under torch.compile."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import triton_ops
from perf import device, render
from perf.cases import layers
from perf.workloads import Workload

ROUTED = "(norm|window|scatter|deterministic|loss)/"


def workloads() -> Sequence[Workload]:
    return layers.WORKLOADS


def markdown(results: render.Results) -> str:
    heading = render.heading(results, "Layers under `enable()`", "perf.layers", "layers")
    return "\n\n".join([heading, *render.workload_tables(results)]) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m perf.layers", description=__doc__)
    parser.add_argument("--only", metavar="REGEX", default=ROUTED, help="time just these workloads")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--out", type=Path, default=Path("perf/out"), help="for layers.json and layers.md")
    options = parser.parse_args()
    if not (chosen := [each for each in workloads() if re.search(options.only, each.name)]):
        parser.error(f"no workload matches {options.only!r}")
    device.get_ready(options.out)
    implementations = device.IMPLEMENTATIONS[: 2 if options.no_compile else 3]
    with triton_ops.enabled():  # builds the launcher, which every process would wait for
        pass
    failures = device.compile_in_parallel(chosen, implementations, workloads)
    bandwidth, rows = device.copy_bandwidth(), []
    for workload in chosen:
        rows.append(device.measure(workload, implementations, bandwidth, failures))
        if not triton_ops.report().kernel_calls or triton_ops.report().fallbacks:
            rows[-1]["ours"] = {"failed": "it is left to aten, at least in part"}
    results = device.setting(bandwidth) | {"implementations": implementations, "workloads": rows}
    render.publish(results, markdown, options.out, "layers")
    return device.complain(rows)


if __name__ == "__main__":
    sys.exit(main())
