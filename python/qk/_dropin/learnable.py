"""Learned step size quantization (LSQ)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from qk import _torch
from qk._dropin.fake_quantize import FakeQuantize
from qk._dropin.observers import _EPS, MovingAverageMinMaxObserver
from qk._dropin.settings import SYMMETRIC, symmetric_zero_point
from qk._ops.autograd import refuse_torch_func
from qk._training import Rule, Stages, State, Step, fake_quant
from qk._training.state import QPARAMS
from qk._training.tracing import exporting


class LearnableFakeQuantize(FakeQuantize):
    """A `FakeQuantize` whose scale and zero point are float32 parameters.

    While the observer is on, it sets them. From `disable_observer()` on, the optimizer does. A symmetric zero
    point is never trained.

    Args:
        use_grad_scaling: Scale their gradients by `1 / sqrt(elements per group * quant_max)`, as LSQ does.

    The other arguments are `FakeQuantize`'s.
    """

    def __init__(
        self,
        observer: Callable[..., nn.Module] = MovingAverageMinMaxObserver,
        quant_min: int | None = None,
        quant_max: int | None = None,
        *,
        use_grad_scaling: bool = False,
        **kwargs: Any,
    ) -> None:
        self._sized = False
        self._shards: dict[str, Any] = {}
        super().__init__(observer, quant_min, quant_max, **kwargs)
        self.use_grad_scaling = use_grad_scaling
        symmetric = self.qscheme in SYMMETRIC
        zero_point = symmetric_zero_point(self.activation_post_process) if symmetric else 0
        scale = self.scale
        del self.scale, self.zero_point
        self.zero_point = nn.Parameter(torch.full_like(scale, zero_point), requires_grad=not symmetric)
        self.scale = nn.Parameter(scale)

    @torch.no_grad()
    def enable_observer(self, enabled: bool = True) -> None:
        # Learning starts from the range itself, whatever the optimizer has done since the last batch.
        observer, min_max = self.activation_post_process, self._stages.rule.keeps_range
        if not enabled and min_max and observer.min_val.numel():
            self._refresh_qparams(self.observer_enabled != 0)
        elif not enabled and not min_max and self.observer_enabled and _has_observed(observer):
            for name, value in zip(QPARAMS, observer.calculate_qparams(), strict=True):
                self._write_where(torch.ones_like(value, dtype=torch.bool), name, value)
        super().enable_observer(enabled)

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """The scale and zero point that the forward pass rounds with, which conversion uses."""
        if not self.observer_enabled:
            return self._frozen_qparams()
        # The optimizer has moved the parameters since the last batch, but no call would round with that.
        scale, zero_point = super().calculate_qparams()
        return scale, zero_point.long()

    def __setattr__(self, name: str, value: Any) -> None:
        # FSDP swaps each parameter between its shard and a whole copy that it later throws away.
        if name in QPARAMS and hasattr(value, "placements"):
            self._shards[name] = value
        super().__setattr__(name, value)

    def _choose_stages(self) -> Stages:
        rule = _LearnedRule(observed=super()._choose_stages().rule)
        return Stages(rule=rule, rounder=_round_with_gradients)

    def _usable(self, scale: Tensor, zero_point: Tensor, eps: Any = None) -> tuple[Tensor, Tensor]:
        """An optimizer's step may leave the scale negative, or the zero point out of range."""
        if eps is None:
            eps = getattr(self.activation_post_process, "eps", _EPS)
        format = self._step.format
        fixed = format.symmetric_zero_point
        # `model.requires_grad_()` hands even a symmetric zero point to the optimizer.
        bounds = (format.quant_min, format.quant_max) if fixed is None else (fixed, fixed)
        return scale.detach().float().clamp(min=eps), zero_point.detach().float().clamp(*bounds)

    def _frozen_qparams(self) -> tuple[Tensor, Tensor]:
        scale, zero_point = self._usable(*(_whole(getattr(self, name)) for name in QPARAMS))
        return scale, zero_point.round().long()

    def _state_for(self, x: Tensor, step: Step) -> State | None:
        if (
            torch.compiler.is_dynamo_compiling()
            and self._stages.rule.keeps_range
            and not self._sized
            and x.numel()
        ):
            shape = step.format.groups(x)
            if shape is not None:
                self._size_before_tracing(int(shape[0]))
        return super()._state_for(x, step)

    @_torch.runs_for_real
    def _size_before_tracing(self, channels: int) -> None:
        """Compiled code cannot reshape a parameter, so this must come before the compiler reads them."""
        if self.scale.numel() == 1 and self.activation_post_process.min_val.numel() == 0:
            self._resize((channels,))
        self._sized = True

    def _resize(self, shape: tuple[int, ...]) -> None:
        wrapped = self._shards or _torch.running_ddp() is not None
        if wrapped and self.scale.shape != shape:
            raise RuntimeError(
                "LearnableFakeQuantize's parameters have no channel count yet, and cannot get one inside "
                "DDP or FSDP. Pass num_channels=, or run the model once before wrapping it"
            )
        self._sized = True
        super()._resize(shape)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # What the next forward pass would clamp is not damage. Nor is a FakeQuantize's integer zero point.
        saved: Any = [state_dict.get(prefix + name) for name in QPARAMS]
        if all(isinstance(value, Tensor) and not value.is_complex() for value in saved):
            usable = self._usable(saved[0], saved[1], eps=torch.finfo(torch.float32).tiny)
            for name, value, clamped in zip(QPARAMS, saved, usable, strict=True):
                state_dict[prefix + name] = clamped.where(value.isfinite(), torch.nan)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _follows_range(self) -> Tensor:
        return self.observer_enabled != 0 if self._shards else super()._follows_range()

    def _write_where(self, wanted: Tensor, name: str, value: Tensor) -> None:
        if not hasattr(getattr(self, name), "placements"):
            super()._write_where(wanted, name, value)
        if (shard := self._shards.get(name)) is not None:
            value = value.to(shard.dtype).view_as(wanted)
            shard.copy_(torch.where(_sharded_like(shard, wanted), _sharded_like(shard, value), shard))


@dataclass(frozen=True)
class _LearnedRule(Rule):
    """The parameters, made usable. While the observer is on, the `observed` rule overwrites them."""

    observed: Rule = field(default_factory=Rule)

    @property
    def keeps_range(self) -> bool:
        return self.observed.keeps_range

    def observe(self, module: Any, x: Tensor, step: Step, state: State) -> tuple[Tensor, Tensor]:
        if self.keeps_range:
            seen = State.around(state.min_val, state.max_val, state.eps, state.enabled)
            seen.scale.zero_()  # so it tells which groups the kernel has set
            self.observed.observe(module, x, step, seen)
            scale = torch.where(seen.scale > 0, seen.scale, state.scale.detach())
            zero_point = torch.where(seen.scale > 0, seen.zero_point, state.zero_point.detach())
        else:
            scale, zero_point = self.observed.observe(module, x, step, state)
        scale, zero_point = module._usable(scale, zero_point)
        with torch.no_grad():
            module.scale.copy_(scale)
            module.zero_point.copy_(zero_point)
        return scale, zero_point

    def merge(self, module: Any, min_val: Tensor, max_val: Tensor) -> None:
        self.observed.merge(module, min_val, max_val)


def _round_with_gradients(
    module: LearnableFakeQuantize, x: Tensor, step: Step, scale: Tensor, zero_point: Tensor, enabled: Tensor
) -> Tensor:
    factor = 1.0
    if module.use_grad_scaling:
        factor = (max(x.numel() // scale.numel(), 1) * max(step.format.quant_max, 1)) ** -0.5
    scale = _with_gradient_of(factor * module.scale.float(), scale)
    zero_point = _with_gradient_of(factor * module.zero_point.float(), zero_point)
    return fake_quant(x, step, scale, zero_point, enabled)


class _StandIn(Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, value: Tensor) -> Any:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


def _with_gradient_of(source: Tensor, value: Tensor) -> Tensor:
    """A call rounds with its own copy of a parameter, since the next call may overwrite the parameter."""
    if exporting():  # a Function's backward would be lost
        return value + (source - source.detach())
    refuse_torch_func("LearnableFakeQuantize")
    standing_in: Tensor = _StandIn.apply(source, value)
    return standing_in


def _has_observed(observer: Any) -> bool:
    """One that keeps no range is taken to have."""
    return not hasattr(observer, "min_val") or bool(observer.min_val.isfinite().any())


def _whole(tensor: Any) -> Tensor:
    whole: Tensor = tensor.full_tensor() if hasattr(tensor, "placements") else tensor
    return whole


def _sharded_like(shard: Any, whole: Tensor) -> Tensor:
    """This rank's part of `whole`, with no communication."""
    from torch.distributed.tensor import distribute_tensor  # slow to import

    return distribute_tensor(whole, shard.device_mesh, shard.placements, src_data_rank=None)
