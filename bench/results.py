"""What a row measured, as it is kept in the JSON file and shown in a table."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from operator import truediv
from pathlib import Path
from typing import Any

BEST_PEER, MEMORY = "best peer", "memory"
HEADINGS = [
    "Row",
    "Back end",
    "qk",
    "GB/s",
    "Share of floor",
    "Baselines",
    "Peers",
    "qk's time over theirs, and the target",
]


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.{int(seconds < 1e-4)}f}"


@dataclass(frozen=True)
class Result:
    section: str
    name: str
    op: str
    size: int
    out: bool
    backend: str
    seconds: float
    baselines: dict[str, float]
    peers: dict[str, float]
    targets: dict[str, float]
    bytes_moved: int | None
    note: str
    memory: dict[str, list[int]] = field(default_factory=dict)  # each contender's bytes held, and its peak
    memory_target: float | None = None

    def ratio(self, rival: str) -> float:
        theirs = min(self.peers.values()) if rival == BEST_PEER else {**self.baselines, **self.peers}[rival]
        return self.seconds / theirs

    def over_float(self) -> dict[str, tuple[float, ...]]:
        """Each contender's time, memory held and peak memory, in a training step."""
        times = {"qk": self.seconds, **self.baselines, **self.peers}
        figures = {name: (times[name], *self.memory[name]) for name in times if name in self.memory}
        return {
            name: tuple(map(truediv, each, figures["float"]))
            for name, each in figures.items()
            if name != "float"
        }

    def misses(self) -> list[str]:
        missed = [rival for rival, limit in self.targets.items() if self.ratio(rival) > limit]
        too_much = self.memory_target is not None and self.over_float()["qk"][1] > self.memory_target
        return missed + [MEMORY] * too_much

    def cells(self) -> list[str]:
        def listing(times: dict[str, float]) -> str:
            return ", ".join(
                f"{name} {microseconds(times[name])}" for name in sorted(times, key=times.__getitem__)
            )

        def verdict(rival: str) -> str:
            limit = (
                f" {'>' if rival in self.misses() else '≤'} {self.targets[rival]:.3g}"
                if rival in self.targets
                else ""
            )
            text = f"{rival} {self.ratio(rival):#.3g}{limit}"
            return f"**{text}**" if rival in self.misses() else text

        others = (name for name in self.baselines if name != "floor")
        rivals = dict.fromkeys([*others, *([BEST_PEER] if self.peers else []), *self.targets])
        return [
            self.name,
            self.backend,
            microseconds(self.seconds),
            f"{self.bytes_moved / self.seconds / 1e9:.1f}" if self.bytes_moved else "",
            f"{1 / self.ratio('floor'):.0%}" if "floor" in self.baselines else "",
            listing(self.baselines),
            listing(self.peers),
            "; ".join(filter(None, [", ".join(map(verdict, rivals)), self.note])),
        ]


@dataclass(frozen=True)
class Run:
    stamp: str  # the hardware and the versions
    results: list[Result]

    @classmethod
    def load(cls, path: Path) -> Run:
        try:
            saved = json.loads(path.read_text())
            return cls(_stamp(saved), [Result(**row["extra_info"]) for row in saved["benchmarks"]])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a JSON file written by `make bench`: {error!r}") from None


def _stamp(saved: dict[str, Any]) -> str:
    machine = saved["machine_info"]
    ours = machine["qk"]
    hardware = [machine["cpu"].get("brand_raw", machine["machine"]), f"{ours['cores']} cores", ours["gpu"]]
    versions = {**ours["versions"], "Python": machine["python_version"]}
    return (
        f"{', '.join(filter(None, hardware))}; {machine['system']}. "
        f"{', '.join(f'{name} {version}' for name, version in versions.items())}."
    )
