"""One step of fake quantization: observe a tensor, update the scale and zero point, round to them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from qk._autograd import _Masked

_observe = torch.ops.qk.observe.default
_gated_fake_quant = torch.ops.qk.gated_fake_quant.default


class Step(NamedTuple):
    """The options of `torch.ops.qk.observe`, and fake_quant's `divide`."""

    quant_min: int
    quant_max: int
    axis: int | None = None
    block_size: tuple[int, ...] | None = None
    update: str = "extremes"
    averaging_constant: float = 0.01
    symmetric_zero_point: int | None = None
    range_min: float | None = None
    range_max: float | None = None
    relu: bool = False
    divide: bool = False

    def groups(self, x: Tensor) -> tuple[int, ...] | None:
        """The shape of the state that x needs, or None for one element."""
        if self.axis is not None:
            if not -x.dim() <= self.axis < x.dim():
                raise RuntimeError(f"qk: the channel axis is {self.axis}, but x has shape {list(x.shape)}")
            return (x.shape[self.axis],)
        if self.block_size is None:
            return None
        if len(self.block_size) != x.dim():
            raise RuntimeError(f"qk: block_size is {list(self.block_size)}, but x has shape {list(x.shape)}")
        sizes = zip(x.shape, self.block_size, strict=True)
        return tuple(1 if block == -1 else (size + block - 1) // block for size, block in sizes)


class State(NamedTuple):
    """What a step updates in place, then the least scale and the observer's flag. None is 2^-23, and on."""

    min_val: Tensor
    max_val: Tensor
    scale: Tensor
    zero_point: Tensor
    eps: Tensor | None = None
    enabled: Tensor | None = None

    @classmethod
    def around(
        cls, min_val: Tensor, max_val: Tensor, eps: Tensor | None = None, enabled: Tensor | None = None
    ) -> State:
        """That range, with a new scale of 1 and zero point of 0 for each group."""
        zero_point = torch.zeros_like(min_val, dtype=torch.int32)
        return cls(min_val, max_val, torch.ones_like(min_val), zero_point, eps, enabled)

    @classmethod
    def unobserved(cls, shape: tuple[int, ...], device: torch.device, eps: Tensor | None = None) -> State:
        min_val = torch.full(shape, torch.inf, dtype=torch.float32, device=device)
        return cls.around(min_val, -min_val, eps)


def observe(x: Tensor, step: Step, state: State) -> None:
    _observe(
        x.detach(),
        *state[:4],
        step.quant_min,
        step.quant_max,
        axis=step.axis,
        block_size=step.block_size,
        update=step.update,
        averaging_constant=step.averaging_constant,
        symmetric_zero_point=step.symmetric_zero_point,
        eps=state.eps,
        range_min=step.range_min,
        range_max=step.range_max,
        enabled=state.enabled,
        relu=step.relu,
    )


def fake_quant(x: Tensor, step: Step, scale: Tensor, zero_point: Tensor, enabled: Tensor | None) -> Tensor:
    y: Tensor = _gated_fake_quant(
        x,
        scale,
        zero_point,
        step.quant_min,
        step.quant_max,
        axis=step.axis,
        block_size=step.block_size,
        divide=step.divide,
        enabled=enabled,
        relu=step.relu,
    )
    return y


def qparams_of(
    min_val: Tensor, max_val: Tensor, step: Step, eps: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The scale and zero point of a known range, in its shape. An unobserved group gets 1 and 0."""
    state = State.unobserved((min_val.numel(),), min_val.device, eps)
    per_column = Step(step.quant_min, step.quant_max, 1, symmetric_zero_point=step.symmetric_zero_point)
    observe(torch.stack([min_val.flatten(), max_val.flatten()]), per_column, state)
    return state.scale.view(min_val.shape), state.zero_point.view(min_val.shape)


class _Fused(_Masked):
    @staticmethod
    def forward(ctx: Any, x: Tensor, arguments: tuple[Any, ...]) -> Any:  # type: ignore[override]
        y, mask = _observe_fake_quant(x, *arguments)
        ctx.save_for_backward(mask)
        ctx.strides = y.stride()
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        masked = _Masked.apply if grad.requires_grad else _straight_through
        return masked(grad, *ctx.saved_tensors, ctx.strides), None


# A small tensor's step is mostly Python, so this path skips torch's wrappers: those of the ops, that of
# Function.apply, which is there for torch.func, and the one that looks up `backward` at each call.
_observe_fake_quant = torch.ops.qk._observe_fake_quant.default._op
_straight_through = torch.ops.qk._straight_through.default._op
_apply_fused = super(Function, _Fused).apply
_Fused._backward_cls.apply = _Fused.backward  # type: ignore[attr-defined]


def observe_and_fake_quant(x: Tensor, step: Step, state: tuple[Any, ...], enabled: Any) -> Tensor:
    """`observe` and then `fake_quant`, in one kernel, for an eager call. `state` has a State's fields."""
    min_val, max_val, scale, zero_point, eps, observing = state
    low, high, axis, blocks, update, constant, midpoint, range_min, range_max, relu, divide = step
    with_mask = x.requires_grad and torch.is_grad_enabled()
    arguments = (
        min_val, max_val, scale, zero_point, low, high, axis, blocks, update, constant, midpoint, eps,
        range_min, range_max, observing, relu, enabled, divide, with_mask,
    )  # fmt: skip
    y: Tensor = _apply_fused(x, arguments) if with_mask else _observe_fake_quant(x, *arguments)[0]
    torch._C._increment_version(state[:4])
    return y
