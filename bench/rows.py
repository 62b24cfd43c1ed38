"""What a row of the benchmark is called, and what `--op`, `--backend` and `--size` choose it by."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

import torch

K, M = 1 << 10, 1 << 20
OPS = ("requant", "quant", "dequant", "fake_quant")


def format_size(size: int) -> str:
    return f"{size / M:.3g}M" if size >= 0.9 * M else f"{size / K:.3g}K"


def parse_size(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([KM]?)", text.upper())):
        raise ValueError(f"the size {text!r} is not a number, with K or M after it if you like")
    return float(match[1]) * {"": 1, "K": K, "M": M}[match[2]]


@dataclass(frozen=True)
class Layout:
    """A tensor's shape, and which of its elements share a scale and a zero point."""

    name: str
    shape: tuple[int, ...]
    axis: int | None = None
    group: int | None = None  # along the last dimension
    channels_last: bool = False
    tile: tuple[int, ...] | None = None  # any other block

    @classmethod
    def flat(cls, size: int) -> Layout:
        return cls("per tensor", (size,))

    @property
    def block(self) -> tuple[int, ...]:
        if self.tile is not None:
            return self.tile
        if self.group is not None:
            return (*[1] * (len(self.shape) - 1), self.group)
        return tuple(1 if d == self.axis else size for d, size in enumerate(self.shape))

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(size // block for size, block in zip(self.shape, self.block, strict=True))

    @property
    def per_tensor(self) -> bool:
        return self.block == self.shape


@dataclass(frozen=True)
class Row:
    op: str
    layout: Layout
    dtype: torch.dtype = torch.float32  # of the side that is float
    variant: str = ""
    out: bool = False
    function: bool = False  # qk's function, and not the raw op; `out` always needs that
    threads: int = 1

    @property
    def size(self) -> int:
        return math.prod(self.layout.shape)

    def __str__(self) -> str:
        parts = (
            f"qk.{self.op}" if self.function else self.op,
            self.variant,
            self.layout.name,
            format_size(self.size),
            "" if self.dtype == torch.float32 else str(self.dtype).removeprefix("torch."),
            "out=" if self.out else "",
            f"{self.threads} threads" if self.threads > 1 else "",
        )
        return ", ".join(part for part in parts if part)
