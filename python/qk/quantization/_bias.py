"""Biases as the integer model holds them: int32, in steps of the input's scale times the weight's."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from qk.quantization.spec import FakeQuantizeImplBase, PerTensorGranularity


def accumulator_scale(input_scale: Tensor, weight_scale: Tensor) -> Tensor:
    """One step of a layer's accumulator, for all output channels or each. It is exact in float64."""
    return input_scale.detach().double().reshape(()) * weight_scale.detach().double().flatten()


def bias_in_steps(bias: Tensor, step: Tensor) -> Tensor:
    """Whole numbers in float64, so that the caller can see one that does not fit int32."""
    return (bias.detach().double() / step).round()


def rounded_bias(bias: Tensor, x: FakeQuantizeImplBase, weight: FakeQuantizeImplBase) -> Tensor:
    """The bias that the integer model will add, with a straight-through gradient.

    It is left as it is unless the quantizers of the layer's input and weight both round.
    """
    (input_scale, _, input_on), (weight_scale, _, weight_on) = x._qparams_in_use(), weight._qparams_in_use()
    step = accumulator_scale(input_scale, weight_scale)
    rounded = (bias_in_steps(bias, step) * step).to(bias.dtype)
    return torch.where(torch.logical_and(input_on, weight_on), rounded, bias.detach()) + (
        bias - bias.detach()
    )


def why_bias_is_float(
    x: FakeQuantizeImplBase | None,
    weight: FakeQuantizeImplBase | None,
    weight_shape: Sequence[int],
    channel_axis: int | None,
    channels: int,
) -> str | None:
    """None if the layer's accumulator has one step for each output channel, as `rounded_bias` needs."""
    if x is None or weight is None:
        return f"the layer's {'input' if x is None else 'weight'} is float"
    if x.is_dynamic or weight.is_dynamic:
        return "a dynamic scale changes with every input"
    if not isinstance(x.spec.granularity, PerTensorGranularity):
        return "the layer's input has more than one scale"
    axis, block_size = weight.layout(len(weight_shape))
    per_channel = axis is not None and axis == channel_axis and weight_shape[axis] == channels
    if block_size is not None or not (axis is None or per_channel):
        return "the weight's scales are not per tensor or per output channel"
    return None
