"""Plug-ins as the stages of a fake-quant module: handing them tensors, and checking what they return."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qk._training import Rule, Stages, State, Step
from qk._training.stages import Snapshot
from qk._training.step import observe_range
from qk._training.tracing import is_traced
from qk.quantization.spec._groups import group_shape, per_group, returned_pair, returned_range, spread
from qk.quantization.spec._registry import replaces
from qk.quantization.spec.qparams_calculator import QParamsCalculatorBase, RunningRangeMixin

_EPS = torch.finfo(torch.float32).eps


def reads_whole_tensor(calculator: QParamsCalculatorBase) -> bool:
    """Whether observing a tensor's least and greatest values may differ from observing all of it."""
    ranges = type(calculator.range_calculator)
    own_range = replaces(ranges, "generate_min_max") or not ranges._IN_KERNEL
    return own_range or replaces(type(calculator), "compute_qparams")


def stages_for(calculator: QParamsCalculatorBase, rounder: type, dynamic: bool) -> Stages:
    """The kernel's, but for the methods that a plug-in replaces."""
    rule = Rule(dynamic)
    if replaces(type(calculator), "compute_qparams"):
        rule = OwnQParamsRule(dynamic)
    elif replaces(type(calculator), "update_running_range"):
        rule = CalculatorRule(dynamic)
    in_python = isinstance(rule, CalculatorRule) or reads_whole_tensor(calculator)
    own_rounder = round_by_plugin if replaces(rounder, "fake_quantize") else None
    return Stages(find_range if in_python else None, rule, own_rounder)


def find_range(module: Any, x: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    calculator, shape = module.qparams_calculator, group_shape(step.format, x)
    if not is_traced():
        module._group_shape = shape
    return returned_range(
        calculator._find_range(x), shape, x.device, calculator.range_calculator, "generate_min_max"
    )


def round_by_plugin(
    module: Any, x: Tensor, step: Step, scale: Tensor, zero_point: Tensor, on: Tensor
) -> Tensor:
    x = step.activate(x)
    if not (is_traced() or on):
        return x
    y = module.fake_quantize(x, spread(scale, step.format, x), spread(zero_point, step.format, x))
    if not isinstance(y, Tensor) or y.shape != x.shape:
        raise RuntimeError(f"{type(module).__name__}.fake_quantize must return a tensor of its input's shape")
    return torch.where(on.view(()) != 0, y.to(x.dtype), x) if is_traced() else y.to(x.dtype)


@dataclass(frozen=True)
class CalculatorRule(Rule):
    """Runs the module's qparams calculator."""

    def update(self, module: Any, x: Tensor, low: Tensor, high: Tensor, step: Step, state: State) -> None:
        calculator, shape = module.qparams_calculator, low.shape
        lowest, highest = step.format.quant_min, step.format.quant_max
        batch = State.unobserved(shape, x.device)
        observe_range(low, high, step._replace(update="blend"), batch)  # widens to 0, and applies float_range
        usable = batch.min_val <= batch.max_val  # a group with no finite value keeps its state
        low, high = torch.where(usable, batch.min_val, 0.0), torch.where(usable, batch.max_val, 0.0)

        if isinstance(calculator, RunningRangeMixin):
            calculator._hold(state.min_val.view(shape), state.max_val.view(shape))
        method = f"{type(calculator).__name__}.compute_qparams"
        scale, zero_point = returned_pair(calculator.compute_qparams(x, low, high), method)
        if isinstance(calculator, RunningRangeMixin):
            low, high = calculator.running_min, calculator.running_max

        scale = per_group(scale, shape, x.device, f"{method}'s scale")
        scale = torch.where(scale == 0, _EPS, scale)  # a group of zeros
        zero_point = (step.format.symmetric_zero_point or 0) if zero_point is None else zero_point
        zero_point = per_group(zero_point, shape, x.device, f"{method}'s zero point").round()
        if not is_traced():
            in_order = low.isfinite() & high.isfinite() & (low <= high)
            inside = (lowest <= zero_point) & (zero_point <= highest)
            rule = "running range, which super().compute_qparams updates, must be finite and in order"
            _expect(in_order, usable, f"{type(calculator).__name__}'s {rule}")
            _expect(scale.isfinite() & (scale > 0), usable, f"{method}'s scale must be finite and positive")
            _expect(inside, usable, f"{method}'s zero point must be in [{lowest}, {highest}]")

        if state.enabled is not None:
            usable = usable & (state.enabled.view(()) != 0)
        own: Any
        for own, new in zip(state, (low, high, scale, zero_point.int()), strict=False):
            own.copy_(torch.where(usable, new, own.view(shape)).view(own.shape))


@dataclass(frozen=True)
class OwnQParamsRule(CalculatorRule):
    """The calculator replaces `compute_qparams`, so its scales need not be the kernel's for a range."""

    def qparams(self, module: Any, min_val: Tensor, max_val: Tensor) -> tuple[Tensor, Tensor]:
        """What it makes of a first batch that holds only these extremes."""
        low, high = (end.reshape(module._group_shape or end.shape) for end in (min_val, max_val))
        spare_dims = [dim for dim, size in enumerate(low.shape) if size == 1]
        x = torch.cat([low, high], spare_dims[0]) if spare_dims else torch.where(-low > high, low, high)
        state, before = State.unobserved(low.shape, low.device), Snapshot(module)
        self.update(module, x, low, high, module._step._replace(range_min=None, range_max=None), state)
        before.restore(torch.tensor(True, device=low.device))
        return state.scale.view_as(min_val), state.zero_point.view_as(min_val)

    def merge(self, module: Any, min_val: Tensor, max_val: Tensor) -> None:
        if torch.equal(min_val, module.min_val) and torch.equal(max_val, module.max_val):
            return
        from_range, _ = self.qparams(module, module.min_val, module.max_val)
        if torch.equal(from_range.view_as(module.scale), module.scale):
            return super().merge(module, min_val, max_val)
        warnings.warn(
            f"{type(module.qparams_calculator).__name__}'s scales do not follow from a range alone, so they "
            "cannot be merged across ranks: each rank keeps its own",
            stacklevel=4,
        )


def _expect(valid: Tensor, among: Tensor, rule: str) -> None:
    if wrong := int((among & ~valid).sum()):
        raise RuntimeError(f"{rule}, but is not in {wrong} of {valid.numel()} groups")
