"""What the integer model reads from a fake-quant module."""

from __future__ import annotations

import copy
from typing import TypeVar

from torch import Tensor, nn

from qk.deploy.checks import check_trained
from qk.deploy.grid import Grid
from qk.deploy.packed import PackedGrid
from qk.quantization.spec import FakeQuantizeImplBase, PerChannelGranularity, PerTensorGranularity
from qk.quantization.spec._formats import FormatQuantizer

_Model = TypeVar("_Model", bound=nn.Module)


def frozen_copy(model: _Model) -> _Model:
    """In eval mode, with every observer off and all fake-quant on, whatever the schedule has reached."""
    return freeze(copy.deepcopy(model))


def freeze(model: _Model) -> _Model:
    check_trained(model)
    for module in model.eval().modules():
        if isinstance(module, FakeQuantizeImplBase):
            module._settle()
            module.disable_observer()
            module.enable_fake_quant(not module._is_bypassed)  # a saved state then tells its format version
    return model


def why_not_per_tensor(quantizer: FakeQuantizeImplBase) -> str | None:
    """Integer ops need one scale for an activation, and need it in advance."""
    if isinstance(quantizer, FormatQuantizer):
        return f"it is rounded to {quantizer.spec}"
    if not quantizer.is_standard:
        return "a plug-in does its rounding"
    if quantizer.is_dynamic:
        return "its range is dynamic"
    granularity = quantizer.spec.granularity
    return None if isinstance(granularity, PerTensorGranularity) else f"it is quantized {granularity}"


def has_static_grid(quantizer: FakeQuantizeImplBase) -> bool:
    """Whether one Grid serves an activation of any batch size."""
    simple = isinstance(quantizer.spec.granularity, PerTensorGranularity | PerChannelGranularity)
    return simple and quantizer.is_standard and not quantizer.is_dynamic


def activation_grid(quantizer: FakeQuantizeImplBase, rank: int) -> Grid:
    return _grid(quantizer, quantizer.scale, quantizer.zero_point, rank)


def weight_grid(name: str, quantizer: FakeQuantizeImplBase, weight: Tensor) -> Grid | PackedGrid | None:
    """None if a plug-in does the rounding, since its results need not lie on a grid."""
    if not weight.is_meta and weight.isnan().any():
        raise ValueError(f"{name} holds NaN, which no integer stands for")
    if isinstance(quantizer, FormatQuantizer):
        return PackedGrid(weight, quantizer.format_for(weight), **quantizer._range_for(weight))
    return _grid(quantizer, *quantizer.qparams_for(weight), weight.dim()) if quantizer.is_standard else None


def _grid(quantizer: FakeQuantizeImplBase, scale: Tensor, zero_point: Tensor, rank: int) -> Grid:
    return Grid(scale, zero_point, quantizer._step.grouped(*quantizer.layout(rank)).format)
