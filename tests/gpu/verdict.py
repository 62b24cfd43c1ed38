"""What check.py found, in at most 30 lines."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from results import Result

LINES, WIDTH = 30, 160


@dataclass
class Outcome:
    """Of one command. `status` is its exit status, or None if it was stopped or never started."""

    name: str
    status: int | None
    seconds: float
    last_line: str
    collected: int = 0
    tests: dict[str, dict[str, str]] = field(default_factory=dict)
    rows: list[Result] = field(default_factory=list)  # of the benchmark

    def read(self, records: Path) -> None:
        for record in map(json.loads, records.read_text(encoding="utf-8").splitlines()):
            if "collected" in record:
                self.collected = record["collected"]
            elif "row" in record:
                self.rows.append(Result(**record["row"]))
            else:
                self.tests[record.pop("test")] = record  # a teardown's failure replaces the call's pass

    def reasons(self, outcome: str) -> dict[str, str]:
        return {test: each["reason"] for test, each in self.tests.items() if each["outcome"] == outcome}

    @property
    def not_run(self) -> int:
        return max(0, self.collected - sum("::" in test for test in self.tests))

    @property
    def word(self) -> str:
        if self.reasons("failed"):
            return "FAILED"
        if self.status is None or self.not_run:
            return "UNFINISHED"
        return "FAILED" if self.status else "ok"

    def __str__(self) -> str:
        counts = Counter(each["outcome"] for each in self.tests.values()) + Counter({"not run": self.not_run})
        detail = ", ".join(f"{count} {what}" for what, count in sorted(counts.items()))
        return f"{self.word:<10} {self.name:<15} {self.seconds:4.0f} s  {detail or self.last_line}"


def _speeds(results: list[Result]) -> list[str]:
    lines = []
    for backend in dict.fromkeys(result.backend for result in results):
        own = [result for result in results if result.backend == backend]
        shares = [1 / result.ratio(next(iter(result.baselines))) for result in own if result.baselines]
        excess = {
            f"{result.name}: {result.ratio(rival):.2f} times {rival}": result.ratio(rival)
            / result.targets[rival]
            for result in own
            for rival in result.misses()
        }
        floor = f"median {median(shares):.0%} of the floor's speed, " if shares else ""
        missed = sum(bool(result.misses()) for result in own)
        lines.append(f"{backend}: {floor}{missed} of {len(own)} rows miss a target")
        lines += [f"  {row}" for row in sorted(excess, key=excess.__getitem__, reverse=True)[:2]]
    return lines


def _failures(outcomes: list[Outcome]) -> list[str]:
    """One fault tends to fail many tests with one message, in which only the numbers differ."""
    alike = defaultdict(list)
    for outcome in outcomes:
        for test, reason in outcome.reasons("failed").items():
            alike[re.sub(r"\d+", "", reason)].append((test, reason))
    groups = sorted(alike.values(), key=len, reverse=True)
    return [f"{len(group)} x {group[0][1][:80]} | {group[0][0]}" for group in groups]


def verdict(outcomes: list[Outcome], folder: Path) -> list[str]:
    skips = {reason for outcome in outcomes for reason in outcome.reasons("skipped").values()}
    missing = sorted({found[1] for reason in skips if (found := re.fullmatch(r"needs (\w+)", reason))})
    lines = [
        *map(str, outcomes),
        *([f"NOT TESTED: all that needs {', '.join(missing)}. WHEELS= can bring them."] if missing else []),
        *_speeds([row for outcome in outcomes for row in outcome.rows]),
        *_failures(outcomes),
    ]
    words = {outcome.word for outcome in outcomes}
    overall = next((word for word in ("FAILED", "UNFINISHED") if word in words), "PASSED")
    return [line[:WIDTH] for line in lines[: LINES - 1]] + [f"{overall}. The logs are in {folder}"]
