"""Gradients. LibTorch's stable ABI has no autograd, so they are registered from here.

`torch.library.register_autograd` cannot save a mask that the op does not return, and costs twice as much per
step as a plain `autograd.Function`. So `fake_quant` has a kernel at the Autograd key, which calls private
ops. `torch.export` records the op above that key, so exported programs hold only the public one.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from qk._native import LIBRARY
from qk._plan import OBSERVING, OPS_WITH_OUT

_fake_quant = torch.ops.qk.fake_quant.default
_gated_fake_quant = torch.ops.qk.gated_fake_quant.default
_observe = torch.ops.qk.observe.default
_fake_quant_with_mask = torch.ops.qk._fake_quant_with_mask.default
_straight_through = torch.ops.qk._straight_through.default
_lsq = torch.ops.qk._lsq.default

_below_autograd = torch._C._AutoDispatchBelowAutograd


class _Masked(Function):
    """The straight-through gradient as a function of the incoming one. It is its own derivative."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, mask: Tensor, strides: tuple[int, ...]) -> Any:
        ctx.save_for_backward(mask)
        ctx.strides = strides
        return _straight_through(grad, mask, strides)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        differentiable = torch.is_grad_enabled() and grad.requires_grad
        return (
            (_Masked.apply if differentiable else _straight_through)(grad, *ctx.saved_tensors, ctx.strides),
            None,
            None,
        )


class _StraightThrough(_Masked):
    """Only x needs a gradient, so one bit per element is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, args: tuple[Any, ...], options: dict[str, Any]) -> Any:  # type: ignore[override]
        y, mask = _fake_quant_with_mask(x, *args, **options)
        ctx.save_for_backward(mask)
        ctx.strides = y.stride()  # the order of the mask's bits
        return y


class _Learned(Function):
    """The scale or zero point needs a gradient. That takes x itself, from which the mask is found again."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor,
        zero_point: Tensor | None,
        bounds: tuple[int, int],
        options: dict[str, Any],
    ) -> Any:
        ctx.save_for_backward(x, scale, zero_point)
        if (enabled := options.get("enabled")) is not None:  # it may be toggled before the backward pass
            options = {**options, "enabled": enabled.clone()}
        ctx.bounds, ctx.options = bounds, options
        with _below_autograd():
            return _gated_fake_quant(x, scale, zero_point, *bounds, **options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "qk.fake_quant: learned parameters have no second derivative, so create_graph=True is refused"
            )
        inputs = ctx.saved_tensors
        gradients = zip(
            _lsq(grad, *inputs, *ctx.bounds, **ctx.options), inputs, ctx.needs_input_grad, strict=False
        )
        return *(g.to(of.device, of.dtype) if needed else None for g, of, needed in gradients), None, None


def _fake_quant_autograd(
    op: Any,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    quant_min: int = -128,
    quant_max: int = 127,
    **options: Any,
) -> Any:
    if scale is None:
        raise RuntimeError("qk.fake_quant: scale is None, but must be a tensor")
    if forward_ad._current_level >= 0:
        _refuse_tangents(x, scale, zero_point)
    if torch.is_grad_enabled():
        if scale.requires_grad or (zero_point is not None and zero_point.requires_grad):
            return _Learned.apply(x, scale, zero_point, (quant_min, quant_max), options)
        if x.requires_grad:
            return _StraightThrough.apply(x, (scale, zero_point, quant_min, quant_max), options)
    with _below_autograd():
        return op(x, scale, zero_point, quant_min, quant_max, **options)


def _refuse_tangents(*tensors: Tensor | None) -> None:
    if any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise RuntimeError("qk.fake_quant: forward-mode differentiation is not supported; use backward")


def _observe_in_place(*args: Any, **options: Any) -> None:
    with torch._C._AutoDispatchBelowADInplaceOrView():
        _observe(*args, **options)
    torch.autograd.graph.increment_version(args[1:5])  # a kernel on the stable ABI cannot


LIBRARY.impl("fake_quant", partial(_fake_quant_autograd, _fake_quant), "Autograd")
LIBRARY.impl("gated_fake_quant", partial(_fake_quant_autograd, _gated_fake_quant), "Autograd")
LIBRARY.impl("observe", _observe_in_place, "ADInplaceOrView")

# Nothing differentiable comes out of these, so they skip autograd's fallback and its cost. dequant keeps it,
# to warn anyone who expects a gradient for its scale.
for _op in (
    *("requant", "requant.scalar", "requant_fixed", "quant", "cast_deq", "cast_half", "add_deq_relu"),
    *("_fake_quant_with_mask", "_straight_through", "_lsq", *OBSERVING),
    *(f"_{name}_out" for name in OPS_WITH_OUT),
):
    LIBRARY.impl(_op, torch.library.fallthrough_kernel, "Autograd")
