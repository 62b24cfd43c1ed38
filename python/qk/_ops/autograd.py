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

from qk import _torch
from qk._block_formats import format_named
from qk._ops.native import LIBRARY
from qk._ops.shortcut import shortcut, traceable_shortcut
from qk._ops.table import OPS, STATE

_gated_fake_quant = OPS["gated_fake_quant"].overload
_fake_quant_with_mask = traceable_shortcut("_fake_quant_with_mask", OPS["_fake_quant_with_mask"].overload)
_straight_through = traceable_shortcut("_straight_through", OPS["_straight_through"].overload)
_lsq = OPS["_lsq"].overload
_block_fake_quant = OPS["block_fake_quant"].overload
_block_fake_quant_with_mask = OPS["_block_fake_quant_with_mask"].overload


class Masked(Function):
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
            (Masked.apply if differentiable else _straight_through)(grad, *ctx.saved_tensors, ctx.strides),
            None,
            None,
        )


class _StraightThrough(Masked):
    """Only x needs a gradient, so one bit per element is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, op: Any, call: tuple[tuple[Any, ...], dict[str, Any]]) -> Any:  # type: ignore[override]
        y, mask = op(x, *call[0], **call[1])
        ctx.save_for_backward(mask)
        ctx.strides = y.stride()  # the order of the mask's bits
        return y


class _Plain(Function):
    """The gradient passes unchanged, so nothing is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        with _torch.below_autograd():
            return _block_fake_quant(x, *args, **options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None, None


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
        with _torch.below_autograd():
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
    if _torch.in_forward_ad():
        _refuse_tangents("fake_quant", x, scale, zero_point)
    if torch.is_grad_enabled():
        if scale.requires_grad or (zero_point is not None and zero_point.requires_grad):
            refuse_torch_func("fake_quant")
            if options.get("element"):
                raise RuntimeError(
                    "qk.fake_quant: scale requires grad, but that of a float element cannot be learned"
                )
            return _Learned.apply(x, scale, zero_point, (quant_min, quant_max), options)
        if x.requires_grad:
            refuse_torch_func("fake_quant")
            return _StraightThrough.apply(
                x, _fake_quant_with_mask, ((scale, zero_point, quant_min, quant_max), options)
            )
    with _torch.below_autograd():
        return op(x, scale, zero_point, quant_min, quant_max, **options)


def _block_fake_quant_autograd(x: Tensor, format: str, *args: Any, **options: Any) -> Any:
    if _torch.in_forward_ad():
        _refuse_tangents("block_fake_quant", x)
    if not (torch.is_grad_enabled() and x.requires_grad):
        with _torch.below_autograd():
            return _block_fake_quant(x, format, *args, **options)
    refuse_torch_func("block_fake_quant")
    if format_named(format, "block_fake_quant").gradient == "plain":
        return _Plain.apply(x, (format, *args), options)
    return _StraightThrough.apply(x, _block_fake_quant_with_mask, ((format, *args), options))


def _refuse_tangents(op: str, *tensors: Tensor | None) -> None:
    if any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise RuntimeError(f"qk.{op}: forward-mode differentiation is not supported; use backward")


def refuse_torch_func(op: str) -> None:
    """Its transforms cannot see a Function that runs inside an op."""
    if _torch.in_torch_func():
        raise RuntimeError(
            f"qk.{op}: torch.func cannot differentiate it; use torch.autograd.grad or backward"
        )


def marks_state_changed(op: Any, x: Tensor, *args: Any, **options: Any) -> Any:
    with _torch.below_in_place():
        results = op(x, *args, **options)
    torch.autograd.graph.increment_version(args[: len(STATE)])  # a kernel on the stable ABI cannot
    return results


for _op in OPS.values():
    if _op.autograd == "fake_quant":
        LIBRARY.impl(_op.name, shortcut(_op.name, partial(_fake_quant_autograd, _op.overload)), "Autograd")
    elif _op.autograd == "block_fake_quant":
        LIBRARY.impl(_op.name, _block_fake_quant_autograd, "Autograd")
    elif _op.autograd != "warn":
        LIBRARY.impl(_op.name, torch.library.fallthrough_kernel, "Autograd")
    if _op.autograd == "in_place":
        LIBRARY.impl(_op.name, partial(marks_state_changed, _op.overload), "ADInplaceOrView")
    if _op.out_name:
        LIBRARY.impl(_op.out_name, torch.library.fallthrough_kernel, "Autograd")
