"""Biases as the integer model holds them: int32, in steps of the input's scale times the weight's."""

from __future__ import annotations

import torch
from torch import Tensor


def accumulator_scale(input_scale: Tensor, weight_scale: Tensor) -> Tensor:
    """One step of a layer's accumulator, for all output channels or each. It is exact in float64."""
    return input_scale.detach().double().reshape(()) * weight_scale.detach().double().flatten()


def bias_in_steps(bias: Tensor, step: Tensor) -> Tensor:
    """Whole numbers in float64, so that the caller can see one that does not fit int32."""
    return (bias.detach().double() / step).round()


def round_bias(bias: Tensor, input_scale: Tensor, weight_scale: Tensor, *enabled: Tensor) -> Tensor:
    """The bias that the integer model will add, with a straight-through gradient.

    It is left as it is unless every one of the `enabled` flags is on. They are read on the device.
    """
    step = accumulator_scale(input_scale, weight_scale)
    rounded = (bias_in_steps(bias, step) * step).to(bias.dtype)
    for flag in enabled:
        rounded = torch.where(flag.reshape(()) != 0, rounded, bias.detach())
    return rounded + (bias - bias.detach())
