"""Bilinear interpolation of integers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Taps(NamedTuple):
    """For each output along one dimension: the two inputs around it, and the weight of the second."""

    before: Tensor
    after: Tensor
    weight: Tensor


def taps_of(old: int, new: int, align_corners: bool, device: torch.device) -> Taps:
    """Positions are found in float32, and weights are rounded to 11 bits."""
    shrink = int(align_corners and new > 1)
    step = torch.full((), old - shrink, dtype=torch.float32, device=device) / (new - shrink)
    positions = torch.arange(new, dtype=torch.float32, device=device) * step
    positions = (positions if align_corners else positions + (step / 2 - 0.5)).clamp(0, old - 1)
    before = positions.long()
    return Taps(before, (before + 1).clamp(max=old - 1), ((positions - before) * 2**11).round().long())


def taps_in_10_bits(old: int, new: int, align_corners: bool, device: torch.device) -> Taps:
    """LiteRT's own kernels round the step between positions, so the error grows along the row."""
    shrink = int(align_corners and new > 1)
    step = (1024 * (old - shrink) + (new - shrink) // 2) // (new - shrink)
    positions = torch.arange(new, device=device) * step + (0 if align_corners else step // 2 - 512)
    before, after = ((each >> 10).clamp(0, old - 1) for each in (positions, positions + 1023))
    return Taps(before, after, positions - 1024 * before)


def interpolate(values: Tensor, taps: Sequence[Taps], one: int) -> Tensor:
    """Along the last two dimensions, with no rounding. The result is `one**2` times too large."""
    for dim, (before, after, weight) in zip((-2, -1), taps, strict=True):
        weight = weight.view(-1, *[1] * (-1 - dim))
        values = values.index_select(dim, before) * (one - weight) + values.index_select(dim, after) * weight
    return values
