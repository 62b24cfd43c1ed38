"""`observe` in plain torch: its definition, as definitions.py has the other ops'."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from qk._ops.backends.definitions import Granularity

_FLOAT32 = torch.finfo(torch.float32)


def _finite(values: Tensor) -> Tensor:
    return values.clamp(_FLOAT32.min, _FLOAT32.max)


def _divide(values: Tensor, divisor: float) -> Tensor:
    return values / torch.full_like(values, divisor)  # a single number may become a product


def batch_range(each: Granularity, like: Tensor) -> tuple[Tensor, Tensor]:
    """Of each group's finite values, in the shape of `like`; (inf, -inf) if it has none."""
    x = each.x.float().flatten() + 0.0  # without -0
    owners = each.owners(like).flatten()

    def extreme(kind: str, neutral: float) -> Tensor:
        values = x.masked_fill(~x.isfinite(), neutral)
        return x.new_full((like.numel(),), neutral).scatter_reduce(0, owners, values, kind).view(like.shape)

    return extreme("amin", math.inf), extreme("amax", -math.inf)


def advance(update: str, c: float, old: Tensor, new: Tensor, extreme: Any) -> Tensor:
    match update:
        case "extremes":
            return torch.where(extreme(new, old), new, old)
        case "average":
            return _finite(old + c * _finite(new - old))
        case "blend":
            return _finite(c * new + (1 - c) * old)
    return new


def parameters(
    low: Tensor, high: Tensor, quant_min: int, quant_max: int, symmetric_zero_point: int | None, eps: Tensor
) -> tuple[Tensor, Tensor]:
    low, high, steps = low.clamp(max=0), high.clamp(min=0), quant_max - quant_min
    if symmetric_zero_point is not None:
        scale = _finite(_divide(torch.maximum(-low, high), steps / 2)).maximum(eps)
        return scale, torch.full_like(scale, symmetric_zero_point)
    scale = _divide(_finite(high - low), steps).maximum(eps)
    return scale, (quant_min - (low / scale).round()).clamp(quant_min, quant_max)


def observe(each: Granularity, a: Any) -> None:
    """Moves the state on."""
    min_val, max_val, update = a.min_val, a.max_val, a.update
    low, high = batch_range(each, min_val)
    if a.gain is not None:
        ends = torch.stack([low, high]) * a.gain.view_as(low) + 0.0
        low = ends.masked_fill(~ends.isfinite(), math.inf).amin(0)
        high = ends.masked_fill(~ends.isfinite(), -math.inf).amax(0)
    empty = low > high
    low, high = low.masked_fill(empty, 0), high.masked_fill(empty, 0)
    if a.relu:
        low, high = low.clamp(min=0), high.clamp(min=0)
    if a.bounds:
        low, high = low.clamp(*a.bounds) + 0.0, high.clamp(*a.bounds) + 0.0
    if update == "blend" or a.range_min is not None or a.range_max is not None:
        low, high = low.clamp(max=0), high.clamp(min=0)
    low = low if a.range_min is None else torch.full_like(low, a.range_min) + 0.0
    high = high if a.range_max is None else torch.full_like(high, a.range_max) + 0.0

    c, has_history = a.averaging_constant, min_val < math.inf
    low = torch.where(has_history, advance(update, c, min_val, low, torch.lt), low)
    high = torch.where(has_history, advance(update, c, max_val.view_as(low), high, torch.gt), high)

    eps = low.new_tensor(_FLOAT32.eps) if a.eps is None else each(a.eps, torch.float32)
    qparams = parameters(low, high, a.quant_min, a.quant_max, a.symmetric_zero_point, eps)
    changes = each.is_on(a.enabled) & (~empty | (update == "latest"))
    for own, new in zip((min_val, max_val, a.scale, a.zero_point), (low, high, *qparams), strict=True):
        own.copy_(torch.where(changes, new.to(own.dtype), own.view_as(new)).view_as(own))
