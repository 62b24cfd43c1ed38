"""Turns a run's JSON file into a Markdown table and a chart beside it, or compares two runs."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from chart import draw, draw_training
from qk._text import format_table
from results import HEADINGS, MEMORY, Result, Run, microseconds


def _markdown_table(rows: Sequence[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def _training_table(results: list[Result]) -> str:
    """Time, memory held for the backward pass, and peak memory."""
    names = [*dict.fromkeys(name for result in results for name in result.over_float())]
    rows = [["Row", "Float's MB held, and peak", *names, "Target for qk's memory held"]]
    for result in results:
        ratios = {name: " / ".join(f"{x:.2f}" for x in each) for name, each in result.over_float().items()}
        megabytes = " / ".join(f"{count / 1e6:.0f}" for count in result.memory["float"])
        target = (
            f"**{result.memory_target}**" if MEMORY in result.misses() else str(result.memory_target or "")
        )
        rows.append([result.name, megabytes, *(ratios.get(name, "") for name in names), target])
    return _markdown_table(rows)


def markdown(run: Run, chart: str | None, training_chart: str | None = None) -> str:
    missed = [result for result in run.results if result.misses()]
    parts = [
        "# Benchmark results",
        f"Written by `make bench`, on: {run.stamp}",
        f"Medians, in microseconds. {len(missed)} of {len(run.results)} rows miss a target, shown in bold.",
        *([f"![GB/s against size]({chart})"] if chart else []),
    ]
    for section, results in groupby(run.results, lambda result: result.section):
        parts += [f"## {section.rstrip('.')}", _markdown_table([HEADINGS, *map(Result.cells, results)])]
    if steps := [result for result in run.results if result.memory]:
        parts += [
            "## Training steps against float",
            "A cell has the time, the memory held for the backward pass and the peak memory, over float's.",
            _training_table(steps),
            *(
                [f"![Time and memory of a training step, over float's]({training_chart})"]
                if training_chart
                else []
            ),
        ]
    return "\n\n".join(parts) + "\n"


def compare(old: Run, new: Run) -> str:
    """Machines drift, so each row's change is also given relative to that of its first baseline."""
    before = {(result.section, result.name, result.backend): result for result in old.results}
    rows = [["Row", "Back end", "Old", "New", "New / old", "With the drift removed"]]
    for result in new.results:
        if (earlier := before.pop((result.section, result.name, result.backend), None)) is None:
            rows.append([result.name, result.backend, "", microseconds(result.seconds), "", ""])
            continue
        shared = next((name for name in result.baselines if name in earlier.baselines), None)
        relative = f"{result.ratio(shared) / earlier.ratio(shared):.2f}" if shared else ""
        times = map(microseconds, (earlier.seconds, result.seconds))
        rows.append(
            [result.name, result.backend, *times, f"{result.seconds / earlier.seconds:.2f}", relative]
        )
    absent = f"\n{len(before)} rows are in the old run only." if before else ""
    return f"Old: {old.stamp}\nNew: {new.stamp}\n{format_table(rows)}{absent}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a JSON file that `make bench` wrote")
    parser.add_argument("--against", type=Path, metavar="OLD", help="an earlier one to compare it with")
    arguments = parser.parse_args()
    try:
        run = Run.load(arguments.run)
        old = Run.load(arguments.against) if arguments.against else None
    except ValueError as error:
        parser.error(str(error))
    if old:
        return print(compare(old, run))
    table, chart = arguments.run.with_suffix(".md"), arguments.run.with_suffix(".svg")
    training_chart = chart.with_stem(f"{chart.stem}-steps")
    drawn = {path: function(run, path) for path, function in ((chart, draw), (training_chart, draw_training))}
    names = (path.name if drawn[path] else None for path in drawn)
    table.write_text(markdown(run, *names), encoding="utf-8")
    print("Wrote", arguments.run, table, *(path for path in drawn if drawn[path]))


if __name__ == "__main__":
    main()
