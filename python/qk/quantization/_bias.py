"""Biases as the integer model holds them: int32, in steps of the input's scale times the weight's."""

from __future__ import annotations

import torch
from torch import Tensor

from qk.quantization.spec import FakeQuantizeImplBase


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
    value = torch.where(torch.logical_and(input_on, weight_on), rounded, bias.detach())
    return value + (bias - bias.detach())
