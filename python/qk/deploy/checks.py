"""State that would make a deployed model wrong, and silently so."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor, nn

import qk
from qk._paths import joined
from qk._text import first_few
from qk._training import Rule
from qk.deploy.grid import Grid
from qk.deploy.packed import PackedGrid
from qk.quantization.spec import FakeQuantizeImplBase
from qk.quantization.spec.fake_quantize import check_saved_quantizers


def check_trained(model: nn.Module) -> None:
    """Raises or warns for what training has left in a prepared model."""
    for name, module in model.named_modules():
        expect_statistics(name or type(module).__name__, module)
    quantizers = [m for m in model.modules() if isinstance(m, FakeQuantizeImplBase) and not m._is_bypassed]
    ranged = [each for each in quantizers if each._stages.rule.keeps_range and not each.scale.is_meta]
    if blind := [each.name for each in ranged if _saw_nothing(each)]:
        warnings.warn(
            f"these quantizers have seen no finite value other than 0, so their scales mean nothing: "
            f"{first_few(blind)}. Run real data through the model in calibration_mode()",
            stacklevel=2,
        )
    if stale := [each.name for each in ranged if _has_stale_zero_point(each)]:
        warnings.warn(
            f"the zero point is not that of the range in {first_few(stale)}. An average of checkpoints or "
            "buffers does this, since integers cannot follow it. Run a batch in calibration_mode()",
            stacklevel=2,
        )


def expect_statistics(name: str, norm: Any) -> None:
    for statistic in ("running_mean", "running_var"):
        values = getattr(norm, statistic, None)
        if type(values) is Tensor and not values.is_meta and values.isnan().any():
            raise ValueError(
                f"{name}: the batch norm's {statistic} holds NaN, which one bad training batch is enough to "
                "cause. Load an earlier checkpoint, or call its reset_running_stats() and train on"
            )


def _saw_nothing(quantizer: FakeQuantizeImplBase) -> bool:
    """A scale that was set by hand needs no range."""
    low, high, scale = quantizer.min_val, quantizer.max_val, quantizer.scale
    only_zeros = not quantizer.is_weight and not (low.any() or high.any())
    return bool(only_zeros or (low == torch.inf).all()) and bool(((scale == 1) | (scale < 1e-6)).all())


def _has_stale_zero_point(quantizer: FakeQuantizeImplBase) -> bool:
    """The scale is about the range's, so the two were not set by hand."""
    rule, observed = quantizer._stages.rule, quantizer.min_val < torch.inf
    if type(rule) is not Rule or not observed.any():
        return False
    scale, zero_point = rule.qparams(quantizer, quantizer.min_val, quantizer.max_val)
    follows = observed & quantizer.scale.isclose(scale, rtol=0.05, atol=0)
    return bool((follows & ((quantizer.zero_point - zero_point).abs() > 1)).any())


def refuse_rounded_masks(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Format version 1 has integer ops around an attention mask, which a model of version 2 lacks."""
    grids = {key for key in state if key.startswith(prefix) and key.endswith("_grid.scale")}
    if extra := sorted(grids - model.state_dict(prefix=prefix).keys()):
        raise RuntimeError(
            f"this model has no {extra[0]}. If the state is from qk 0.1, which rounded attention masks, call "
            'load_state_dict({"qk_format_version": torch.tensor(1)}, strict=False) on the prepared model, '
            "and finalize it again"
        )


def check_saved(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Refuses a finalized model's state before any of it is copied."""
    check_saved_quantizers(model, state, prefix)
    for path, module in model.named_modules(prefix=prefix[:-1], remove_duplicate=False):
        if not isinstance(module, Grid | PackedGrid | qk.Dequantize):
            continue
        for name in ("scale", "tensor_scale"):
            values = state.get(key := joined(path, name))
            if not isinstance(values, Tensor) or values.is_meta:
                continue
            # A block of zeros has a scale of 0, and some formats keep a sign in theirs.
            any_sign = isinstance(module, PackedGrid) and name == "scale"
            if not (valid := values.isfinite() & ((values > 0) | any_sign)).all():
                rule = "finite" if any_sign else "finite and positive"
                raise RuntimeError(f"{key} holds {values[~valid].flatten()[0].item()}, but must be {rule}")
