"""Time the workloads for triton_ops, eager and torch.compile in one run, and check each result."""

import argparse
import re
import sys
from pathlib import Path

from perf import charts, device, render
from perf.cases import topk
from perf.measure import host, models, norms, scans
from perf.workloads import WORKLOADS


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m perf", description=__doc__)
    parser.add_argument("--only", metavar="REGEX", help="time just these workloads, and nothing on the host")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument(
        "--out", type=Path, default=Path("perf/out"), help="for results.json, results.md and chart.png"
    )
    options = parser.parse_args()
    chosen = [workload for workload in WORKLOADS if re.search(options.only or "", workload.name)]
    if not chosen:
        parser.error(f"no workload matches {options.only!r}")
    device.get_ready(options.out)
    implementations = device.IMPLEMENTATIONS[: 2 if options.no_compile else 3]
    print(f"{len(chosen)} workloads", flush=True)
    failures = device.compile_in_parallel(chosen, implementations)
    bandwidth = device.copy_bandwidth()
    results: render.Results = {
        **device.setting(bandwidth),
        "implementations": implementations,
        "workloads": [device.measure(workload, implementations, bandwidth, failures) for workload in chosen],
    }
    pair = device.IMPLEMENTATIONS[:2]
    if any("topk" in workload.name for workload in chosen):
        results["ordered_topk"] = [device.measure(each, pair, bandwidth, {}) for each in topk.ordered_topk()]
    if any(workload.family == "reduce" for workload in chosen):
        results["recorded"] = [
            device.measure(each, pair, bandwidth, {}) for each in models.recorded_reductions()
        ]
        results["total_norms"] = models.total_norms(bandwidth)
        results["norm_errors"] = norms.errors_and_backward_times(bandwidth)
    if not options.only:
        results["cumsum_errors"] = scans.cumsum_errors()
        results["flag"] = device.flag_on_and_off()
        results["variants"] = host.variants_for_500_lengths()

    render.publish(results, render.markdown, options.out, "results")
    charts.workloads(results, options.out / "chart.png")
    rows = results["workloads"] + results.get("recorded", []) + results.get("ordered_topk", [])
    return device.complain(rows)


if __name__ == "__main__":
    sys.exit(main())
