"""Results as bar charts."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from perf import render

Bars = Mapping[str, Mapping[str, float]]
"""Their lengths, by group and by way to run."""

_WAYS = {
    "eager": ("eager", "#9a9a9a"),
    "ours": ("triton_ops", "#1f6fb2"),
    "enable": ("enable()", "#1f6fb2"),
    "compile": ("torch.compile", "#e09a3e"),
    "backend": ('backend="triton_ops"', "#2e8b57"),
}


def _draw(
    panels: Mapping[str, Bars], mark: float, size: Sequence[float], path: Path, labels: Sequence[str] = ()
) -> None:
    """The panels share their groups. The first has a line at `mark`. `labels` has a format for each."""
    from matplotlib.figure import Figure

    figure, groups = Figure(figsize=(size[0], size[1]), layout="constrained"), next(iter(panels.values()))
    ways = [way for way in _WAYS if any(way in each for each in groups.values())]
    thickness, row = 0.8 / len(ways), figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, bars), label in itertools.zip_longest(row, panels.items(), labels):
        for slot, way in enumerate(ways):
            found = {
                k - 0.4 + (slot + 0.5) * thickness: x[way] for k, x in enumerate(bars.values()) if way in x
            }
            drawn = axes.barh(list(found), list(found.values()), thickness, color=_WAYS[way][1])
            if label:
                axes.bar_label(drawn, fmt=label, fontsize=6, padding=2)
        axes.margins(x=0.08)
        axes.set(ylim=(len(bars) - 0.5, -0.5), xlabel=title)
    row[0].axvline(mark, color="black", linewidth=0.8)
    row[0].set_yticks(range(len(groups)), list(groups), fontsize=8)
    names = [_WAYS[way][0] for way in ways]
    figure.legend(row[0].containers, names, loc="outside upper center", ncols=len(ways), frameon=False)
    figure.savefig(path, dpi=110)


def workloads(results: render.Results, path: Path) -> None:
    bars = {
        row["name"]: {way: 100 * (render.share(row, way) or 0) for way in results["implementations"]}
        for row in results["workloads"]
    }
    _draw({f"% of copy bandwidth, {results['device']}": bars}, 100, (8, 1.2 + 0.24 * len(bars)), path)


def steps(speed_ups: Bars, first_seconds: Bars, device: str, path: Path) -> None:
    panels = {f"speed-up over eager, {device}": speed_ups, "seconds to the first step": first_seconds}
    _draw(panels, 1, (9, 1.2 + 0.42 * len(speed_ups)), path, ("%.2f", "%.0f"))
