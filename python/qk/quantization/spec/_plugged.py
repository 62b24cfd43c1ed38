"""Observing through plug-ins, which are Python and cannot be told by a kernel whether to run.

Eager code reads the flag and skips them. Traced code runs them, and discards the results if it is off.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from qk._training import State, Step
from qk.quantization.spec._groups import group_shape, observe_range, per_group, returned_pair, returned_range
from qk.quantization.spec.granularity import Layout
from qk.quantization.spec.qparams_calculator import QParamsCalculatorBase, RunningRangeMixin

_EPS = torch.finfo(torch.float32).eps


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch._C._get_tracing_state() is not None


def observe(calculator: QParamsCalculatorBase, by_kernel: bool, x: Tensor, step: Step, state: State) -> None:
    """As `qk._training.observe`. With `by_kernel`, only the range calculator is a plug-in."""
    if x.numel() == 0 or not (state.enabled is None or is_traced() or state.enabled):
        return
    before = _Snapshot(calculator) if is_traced() else None
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        x = x.relu() if step.relu else x
        shape, ranges = group_shape(Layout(step.axis, step.block_size), x), calculator.range_calculator
        low, high = returned_range(ranges.generate_min_max(x), shape, x.device, ranges, "generate_min_max")
        if by_kernel:
            observe_range(low, high, step, state)
        else:
            _update(calculator, x, low, high, step, state)
        if before is not None and state.enabled is not None:
            before.restore(state.enabled.view(()) == 0)


def qparams_of_range(calculator: QParamsCalculatorBase, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """What the plug-in makes of a first batch that holds only these extremes. Its state is left as it was."""
    spare_dims = [dim for dim, size in enumerate(low.shape) if size == 1]
    x = torch.cat([low, high], spare_dims[0]) if spare_dims else torch.where(-low > high, low, high)
    state, before = State.unobserved(low.shape, low.device), _Snapshot(calculator)
    _update(calculator, x, low, high, calculator._step._replace(range_min=None, range_max=None), state)
    before.restore(torch.tensor(True, device=low.device))
    return state.scale, state.zero_point


class _Snapshot:
    """The buffers of a calculator. They are found again by name, since a plug-in may assign new ones."""

    def __init__(self, calculator: nn.Module) -> None:
        self._saved: list[tuple[Any, str, Tensor]] = [
            (module._buffers, name, buffer.clone())
            for module in calculator.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None
        ]

    def restore(self, wanted: Tensor) -> None:
        for buffers, name, old in self._saved:
            buffers[name].copy_(torch.where(wanted, old, buffers[name]))


def _update(
    calculator: QParamsCalculatorBase, x: Tensor, low: Tensor, high: Tensor, step: Step, state: State
) -> None:
    shape = low.shape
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
    zero_point = (step.symmetric_zero_point or 0) if zero_point is None else zero_point
    zero_point = per_group(zero_point, shape, x.device, f"{method}'s zero point").round()
    if not is_traced():
        in_order = low.isfinite() & high.isfinite() & (low <= high)
        inside = (step.quant_min <= zero_point) & (zero_point <= step.quant_max)
        rule = "running range, which super().compute_qparams updates, must be finite and in order"
        _expect(in_order, usable, f"{type(calculator).__name__}'s {rule}")
        _expect(scale.isfinite() & (scale > 0), usable, f"{method}'s scale must be finite and positive")
        _expect(inside, usable, f"{method}'s zero point must be in [{step.quant_min}, {step.quant_max}]")

    if state.enabled is not None:
        usable = usable & (state.enabled.view(()) != 0)
    results = (low, high, scale, zero_point.to(torch.int32))
    for own, new in zip((state.min_val, state.max_val, state.scale, state.zero_point), results, strict=True):
        own.copy_(torch.where(usable, new, own.view(shape)).view(own.shape))


def _expect(valid: Tensor, among: Tensor, rule: str) -> None:
    if wrong := int((among & ~valid).sum()):
        raise RuntimeError(f"{rule}, but is not in {wrong} of {valid.numel()} groups")
