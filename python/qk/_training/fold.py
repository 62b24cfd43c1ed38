"""Rounds a weight as it will be once a batch norm's gain is folded into it.

With `unfold`, the result is divided by the gain again, for a batch norm that still runs after the layer. That
costs no pass over the activations, and saves none of them. The gain then only chooses the grid, and gets no
gradient. A channel without gain keeps its float weight, since with a zero one gamma would get no gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from qk._ops.autograd import Masked
from qk._training.saving import current_saver, derive
from qk._training.step import State, Step, observe_and_fake_quant, run_fused


def fits_kernel(weight: Tensor, gain: Tensor, step: Step) -> bool:
    """The kernel finds a channel's range first, and folds that. So each scale must have one gain."""
    axis = step.format.axis
    one_each = axis is not None and gain.numel() == gain.shape[axis] == weight.shape[axis]
    return one_each and weight.dtype == gain.dtype == torch.float32 and weight.numel() > 0


def in_kernel(
    weight: Tensor, gain: Tensor, unfold: bool, step: Step, state: State, enabled: Tensor
) -> Tensor:
    """For an eager call."""
    if unfold or not (torch.is_grad_enabled() and (weight.requires_grad or gain.requires_grad)):
        y = observe_and_fake_quant(weight, step, state, enabled, (by_channel(gain), unfold))
    else:
        y = _Folded.apply(weight, gain, (step, state, enabled))
    if current_saver() is None:
        return y
    in_use = state.scale.clone(), state.zero_point.clone(), enabled.clone()
    return derive(y, partial(_fold_again, step, unfold), weight, gain, *in_use)


def by_channel(gain: Tensor) -> Tensor:
    return gain.detach().flatten().contiguous()


def _fold_again(
    step: Step, unfold: bool, weight: Tensor, gain: Tensor, scale: Tensor, zero_point: Tensor, enabled: Tensor
) -> Tensor:
    return run_fused(
        weight, step, State.fixed(scale, zero_point), enabled, False, (by_channel(gain), unfold)
    )[0]


class _Folded(Function):
    """The gradients are those of `fake_quant(weight * gain)`, bit for bit."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, gain: Tensor, call: tuple[Step, State, Tensor]) -> Tensor:
        y, mask = run_fused(weight, *call, True, (by_channel(gain), False))
        ctx.save_for_backward(mask, weight, gain)
        ctx.strides = y.stride()
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        mask, weight, gain = ctx.saved_tensors
        grad = Masked.apply(grad, mask, ctx.strides)
        of_gain = (grad * weight).sum_to_size(gain.shape) if ctx.needs_input_grad[1] else None
        return grad * gain if torch.is_grad_enabled() else grad.mul_(gain), of_gain, None


def in_torch(quantize: Callable[[Tensor], Tensor], weight: Tensor, gain: Tensor, unfold: bool) -> Tensor:
    """For any quantizer, and any layout of the gain."""
    gain = gain.to(weight.dtype) if unfold else gain
    rounded = quantize(derive(folded(weight, gain), folded, weight, gain))
    return derive(_unfolded(rounded, weight, gain), _unfolded, rounded, weight, gain) if unfold else rounded


def folded(weight: Tensor, gain: Tensor) -> Tensor:
    return (weight * gain).to(weight.dtype)


def _unfolded(rounded: Tensor, weight: Tensor, gain: Tensor) -> Tensor:
    silent = gain == 0
    return torch.where(silent, weight, rounded / (gain + silent))
