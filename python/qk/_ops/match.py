"""Finds which runtime's arithmetic a device uses, from a dump of its outputs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from qk._ops.functions import requant
from qk._targets import TARGETS, Target


def match_targets(
    observed: Tensor,
    x: Tensor,
    input_scale: Tensor | float,
    input_zero_point: Tensor | int | None,
    output_scale: Tensor | float,
    output_zero_point: Tensor | int | None,
    **options: Any,
) -> dict[str, int]:
    """Each target's count of elements that differ from `observed`, fewest first.

    `observed` is what the device gave for `x`: an integer tensor, or an array, of x's shape. The other
    arguments are `requant`'s, except for those being searched for. `dtype` defaults to that of `observed`.
    Targets that share an arithmetic always tie; others do unless some values fall near a rounding boundary.
    """
    for name in ("target", "arithmetic", "rounding", "out"):
        if name in options:
            raise RuntimeError(f"qk.match_targets: {name} cannot be given, since every target is tried")
    observed = torch.as_tensor(observed, device=x.device)
    if observed.is_floating_point() or observed.is_complex() or observed.dtype == torch.bool:
        raise RuntimeError(f"qk.match_targets: observed has dtype {observed.dtype}, but must hold integers")
    if observed.shape != x.shape:
        raise RuntimeError(
            f"qk.match_targets: observed has shape {list(observed.shape)}, but x has {list(x.shape)}"
        )
    if options.get("dtype") is None:
        if observed.dtype not in (torch.int8, torch.uint8, torch.int16, torch.int32):
            raise RuntimeError(
                f"qk.match_targets: observed has dtype {observed.dtype}, so pass the device's as dtype"
            )
        options["dtype"] = observed.dtype

    observed = observed.long()
    counts: dict[Target, int] = {}
    for name, target in TARGETS.items():
        if target not in counts:
            simulated = requant(
                x, input_scale, input_zero_point, output_scale, output_zero_point, target=name, **options
            )
            counts[target] = int((simulated != observed).sum())
    return dict(
        sorted(((name, counts[target]) for name, target in TARGETS.items()), key=lambda item: item[1])
    )
