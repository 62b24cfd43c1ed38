"""Rounds a weight as it will be once a batch norm's gain is folded into it.

With `unfold`, the result is divided by the gain again, for a batch norm that still runs after the layer. That
costs no pass over the activations, and saves none of them. The gain then only chooses the grid, and gets no
gradient. A channel without gain keeps its float weight, since with a zero one gamma would get no gradient.

A gain broadcasts against the weight, or has one dimension and goes along the weight's first.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from qk import _torch
from qk._ops.native import LIBRARY
from qk._ops.table import OPS
from qk._training.saving import current_saver, derive, is_ordinary
from qk._training.sharded import is_dtensor
from qk._training.step import (
    State,
    Step,
    cached_options,
    direct,
    expect_own_gradient,
    masked,
    observe_and_fake_quant,
)
from qk._training.tracing import may_fuse

_fold_gradients = OPS["_fold_gradients"].overload


@dataclass
class FunctionalNorm:
    """A call of `F.batch_norm` in the user's own code, with what folding needs of a batch norm module."""

    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor
    running_var: Tensor
    training: bool
    momentum: float
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        return nn.functional.batch_norm(x, *tensors, self.training, self.momentum, self.eps)


def gain_of(norm: FunctionalNorm, detached: bool = False) -> Tensor:
    """In eval mode, a batch norm multiplies each channel by this."""
    deviation = (norm.running_var + norm.eps).sqrt()
    if (gamma := norm.weight) is None:
        return deviation.reciprocal()
    return (gamma.detach() if detached else gamma) / deviation


def shift_of(norm: FunctionalNorm, gain: Tensor, bias: Tensor | None) -> Tensor:
    """The folded layer's bias, given the layer's own."""
    shift = gain * (-norm.running_mean if bias is None else bias - norm.running_mean)
    return shift if norm.bias is None else shift + norm.bias


def _broadcast(gain: Tensor, weight: Tensor) -> Tensor:
    return gain.view(-1, *[1] * (weight.dim() - 1)) if gain.dim() == 1 else gain


def fits_kernel(weight: Tensor, gain: Tensor, step: Step) -> bool:
    """The kernel finds a channel's range first, and folds that. So each scale must have one gain."""
    axis, sizes = step.format.axis, gain.shape
    one_each = axis is not None and axis < len(sizes) and sizes.numel() == sizes[axis] == weight.shape[axis]
    return one_each and _suit_kernels(weight, gain)


def _suit_kernels(weight: Tensor, gain: Tensor) -> bool:
    return weight.dtype == gain.dtype == torch.float32 and weight.numel() > 0


def in_kernel(
    weight: Tensor, gain: Tensor, unfold: bool, step: Step, state: State, enabled: Tensor
) -> Tensor:
    """For an eager call, whose result goes to the layer alone."""
    gains = by_channel(gain)
    if unfold or not (torch.is_grad_enabled() and (weight.requires_grad or gain.requires_grad)):
        y = observe_and_fake_quant(weight, step, state, enabled, (gains, unfold))
        expect_own_gradient(y)
    else:
        y = _apply_folded()(weight, gain, (*state, enabled, True, *cached_options(step), gains, False))
        _torch.increment_version(state[:4])
    if (saver := current_saver()) is None or not is_ordinary(weight):
        return y
    in_use = gains, state.scale.clone(), state.zero_point.clone(), enabled.clone()
    return saver.note(y, partial(_fold_again, step, unfold, state[:2]), (weight,), in_use)


def by_channel(gain: Tensor) -> Tensor:
    gain = gain.detach() if gain.requires_grad else gain
    return gain if gain.dim() == 1 else gain.flatten().contiguous()


def _fold_again(step: Step, unfold: bool, ends: tuple[Any, ...], weight: Tensor, *in_use: Tensor) -> Tensor:
    """With the observer off, the range's `ends` are neither read nor written, so the module's will do."""
    gain, scale, zero_point, enabled = in_use
    fixed = *ends, scale, zero_point, None, torch.zeros_like(enabled)
    y: Tensor = direct().step(weight, *fixed, enabled, False, *cached_options(step), gain, unfold)[0]
    return y


class _Folded(Function):
    """`fake_quant(weight * gain)`, as one kernel each way."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, gain: Tensor, arguments: tuple[Any, ...]) -> Any:
        y, mask = direct().step(weight, *arguments)
        ctx.save_for_backward(mask, weight, gain)
        ctx.strides = y.stride()
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        mask, weight, gain = ctx.saved_tensors
        if _takes_one_kernel(ctx, weight, gain):
            return *direct().fold_gradients_in_place(grad, mask, ctx.strides, weight, gain), None
        grad, factor = masked(grad, mask, ctx.strides, is_owned=True), _broadcast(gain, weight)
        of_gain = _gain_gradient(ctx, grad, weight, gain)
        return grad * factor if torch.is_grad_enabled() else grad.mul_(factor), of_gain, None


class _Product(Function):
    """`weight * gain` for a quantizer that runs apart. It has the gradients of `_Folded`, bit for bit."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, gain: Tensor) -> Any:
        product = weight * _broadcast(gain, weight)
        ctx.save_for_backward(weight, gain)
        ctx.strides = product.stride()
        return product

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        weight, gain = ctx.saved_tensors
        if _takes_one_kernel(ctx, weight, gain):
            return _fold_gradients(grad, None, ctx.strides, weight, gain)
        return grad * _broadcast(gain, weight), _gain_gradient(ctx, grad, weight, gain)


# As an op, it is closed to Dynamo, which would trace the backward pass once and so lose second derivatives.
_name = LIBRARY.define("_fold(Tensor weight, Tensor gain) -> Tensor")
LIBRARY.impl(_name, _Product.apply, "CompositeImplicitAutograd")
_product = getattr(torch.ops.qk, _name).default


def _takes_one_kernel(ctx: Any, weight: Tensor, gain: Tensor) -> bool:
    """The gradients' kernel has no derivative, and needs each gain to have one stretch of memory."""
    rows = weight.shape[0]
    has_rows = gain.dim() == 1 and (rows == 1 or ctx.strides[0] * rows == weight.numel())
    return has_rows and not torch.is_grad_enabled()


def _gain_gradient(ctx: Any, grad: Tensor, weight: Tensor, gain: Tensor) -> Tensor | None:
    if not ctx.needs_input_grad[1]:
        return None
    return (grad * weight).sum_to_size(_broadcast(gain, weight).shape).view_as(gain)


@cache
def _apply_folded() -> Callable[..., Any]:
    return _torch.direct_apply(_Folded)


def in_torch(quantize: Callable[[Tensor], Tensor], weight: Tensor, gain: Tensor, unfold: bool) -> Tensor:
    """For any quantizer, and any layout of the gain."""
    gain = gain.to(weight.dtype) if unfold else gain
    has_kernel = gain.requires_grad and _suit_kernels(weight, gain) and not is_dtensor(weight)
    product = _product if has_kernel and may_fuse() else folded
    rounded = quantize(derive(product(weight, gain), folded, weight, gain))
    return derive(_unfolded(rounded, weight, gain), _unfolded, rounded, weight, gain) if unfold else rounded


def folded(weight: Tensor, gain: Tensor) -> Tensor:
    return (weight * _broadcast(gain, weight)).to(weight.dtype)


def _unfolded(rounded: Tensor, weight: Tensor, gain: Tensor) -> Tensor:
    gain = _broadcast(gain, weight)
    silent = gain == 0
    return torch.where(silent, weight, rounded / (gain + silent))
