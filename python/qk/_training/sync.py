"""Merging ranges across ranks."""

from __future__ import annotations

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


def sync_ranges(model: nn.Module, group: dist.ProcessGroup | None = None) -> None:
    """Gives each observer the union of its ranges on all ranks, and refreshes its scale and zero point.

    Every rank of `group` (by default, the world) must call this. It is one all-reduce, and does nothing
    outside distributed training.
    """
    if group is None and not (dist.is_available() and dist.is_initialized()):
        return
    keepers = _range_keepers(model)
    if not keepers:
        return
    owners = [keeper._range_to_merge() for keeper in keepers]
    device = owners[0].min_val.device
    # Negated, a minimum merges by MAX too. An unobserved group is then -inf at both ends, and has no say.
    ends = torch.cat([torch.stack([-o.min_val, o.max_val]).view(2, -1).to(device) for o in owners], dim=1)
    dist.all_reduce(ends, dist.ReduceOp.MAX, group)
    parts = ends.split([owner.min_val.numel() for owner in owners], dim=1)
    with torch.no_grad():
        for keeper, owner, part in zip(keepers, owners, parts, strict=True):
            negated_min, max_val = (end.view_as(owner.min_val).to(owner.min_val.device) for end in part)
            keeper._set_range(-negated_min, max_val)


def _range_keepers(model: nn.Module) -> list[Any]:
    """The modules that have a range to merge, with a warning about those that cannot take part."""
    keepers, covered, foreign, unsized = [], set(), [], []
    module: Any
    for name, module in model.named_modules():
        if module in covered:
            continue
        is_ours = hasattr(module, "_range_to_merge")
        if is_ours and (owner := module._range_to_merge()) is not None:
            covered.update(module.modules())
            if owner.min_val.numel():
                keepers.append(module)
            else:
                unsized.append(name)
        elif not is_ours and hasattr(module, "calculate_qparams") and "min_val" in module._buffers:
            foreign.append(name)
    if foreign:
        warnings.warn(
            f"qk.sync_ranges left out {_some(foreign)}: it merges qk's observers, and torch's four min/max "
            "observers inside qk's modules (see qk.accelerate)",
            stacklevel=3,
        )
    if unsized:
        warnings.warn(
            f"qk.sync_ranges left out {_some(unsized)}, which never ran and so has no channel count. If it "
            "ran on another rank, the all-reduce will fail: give it num_channels=, or run it once everywhere",
            stacklevel=3,
        )
    return keepers


def _some(names: list[str]) -> str:
    return repr(names[0]) + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")
