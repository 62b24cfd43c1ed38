"""The two charts: the ops' GB/s against size, and a training step's time and memory."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from results import Result, Run
from rows import OPS, format_size

_SECTION = "By size."
_COLOURS = {
    "qk": "#d62728",
    "floor": "black",
    "FBGEMM": "#1f77b4",
    "torch.compile": "#2ca02c",
    "onnxruntime": "#9467bd",
    "ATen": "#ff7f0e",
    "torchao": "#8c564b",
}
_TRAINERS = {"qk": "#d62728", "torch": "#ff7f0e", "torchao": "#8c564b", "coreai-opt": "#1f77b4"}

Lines = dict[tuple[str, bool], dict[int, float]]  # (contender, whether it reuses its output): size: GB/s


def _lines(results: list[Result]) -> Lines:
    several = len({result.backend for result in results}) > 1
    lines: Lines = defaultdict(dict)
    for result in results:
        times = {
            f"qk, {result.backend}" if several else "qk": result.seconds,
            **result.baselines,
            **result.peers,
        }
        for name, seconds in times.items():
            if result.bytes_moved and (name in _COLOURS or name.startswith("qk")):
                lines[name, result.out][result.size] = result.bytes_moved / seconds / 1e9
    return lines


def draw(run: Run, path: Path) -> bool:
    """False if the run has no rows by size."""
    by_op = {op: [r for r in run.results if r.section == _SECTION and r.op == op] for op in OPS}
    by_op = {op: results for op, results in by_op.items() if results}
    if not by_op:
        return False
    figure = Figure(figsize=(max(7, 3 * len(by_op)), 4.4), layout="constrained")
    legend = {}
    for axes, (op, results) in zip(
        figure.subplots(1, len(by_op), squeeze=False)[0], by_op.items(), strict=True
    ):
        for (name, out), points in _lines(results).items():
            (legend[name + ", output reused" * out],) = axes.plot(
                *zip(*sorted(points.items()), strict=True),
                ".--" if out else ".-",
                color=_COLOURS.get(name),
                linewidth=2.2 if name.startswith("qk") else 1,
            )
        sizes = sorted({result.size for result in results})
        axes.set(title=op, xscale="log", ylim=(0, None), xlabel="elements")
        axes.set_xticks(sizes, map(format_size, sizes), fontsize=8)
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    figure.axes[0].set_ylabel("GB/s, one thread")
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=5, frameon=False)
    _save(figure, run, path)
    return True


def draw_training(run: Run, path: Path) -> bool:
    """False if the run has no training steps."""
    rows = {
        r.name.removeprefix("training, ").rpartition(", ")[0]: r.over_float() for r in run.results if r.memory
    }
    if not rows:
        return False
    figure = Figure(figsize=(12, 4.4), layout="constrained")
    titles = "Time", "Memory held for the backward pass", "Peak memory"
    for column, axes in enumerate(figure.subplots(1, len(titles), sharey=True)):
        for place, (name, colour) in enumerate(_TRAINERS.items()):
            bars = {i + place / 5: each[name][column] for i, each in enumerate(rows.values()) if name in each}
            drawn = axes.barh([*bars], [*bars.values()], 0.19, color=colour, label=name)
            axes.bar_label(drawn, fmt="%.2f", fontsize=7, padding=2)
        axes.axvline(1, color="black", linewidth=1, label="float training")
        axes.set(title=titles[column], xlabel="times float training's")
        axes.margins(x=0.1)
    axes.set_yticks([i + 0.3 for i in range(len(rows))], [*rows])
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    _save(figure, run, path)
    return True


def _save(figure: Figure, run: Run, path: Path) -> None:
    figure.suptitle(textwrap.fill(run.stamp, 180), fontsize=8)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "qk"}):
        figure.savefig(path, metadata={"Date": None})
