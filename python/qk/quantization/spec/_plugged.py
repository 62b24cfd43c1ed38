"""Observing through plug-ins, which are Python and cannot be told by a kernel whether to run.

Eager code reads the flag and skips them. Traced code runs them, and discards the results if it is off.
"""

from __future__ import annotations


import torch
from torch import Tensor

from qk._training import State, Step
from qk.quantization.spec._groups import group_shape, observe_range, per_group
from qk.quantization.spec._registry import returned_pair
from qk.quantization.spec.granularity import Layout
from qk.quantization.spec.qparams_calculator import QParamsCalculatorBase, RunningRangeMixin

_EPS = torch.finfo(torch.float32).eps


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]


def observe(calculator: QParamsCalculatorBase, by_kernel: bool, x: Tensor, step: Step, state: State) -> None:
    """As `qk._training.observe`. With `by_kernel`, only the range calculator is a plug-in."""
    if x.numel() == 0 or not (state.enabled is None or is_traced() or state.enabled):
        return
    saved = _buffers(calculator) if is_traced() and state.enabled is not None else []
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        x = x.relu() if step.relu else x
        low, high = _range_of(calculator, x, Layout(step.axis, step.block_size))
        if by_kernel:
            observe_range(low, high, step, state)
        else:
            _update(calculator, x, low, high, step, state)
        for buffer, old in zip(calculator.buffers(), saved, strict=False):
            buffer.copy_(torch.where(state.enabled.view(()) != 0, buffer, old))  # type: ignore[union-attr]


def qparams_of_range(calculator: QParamsCalculatorBase, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """What the plug-in makes of a first batch that holds only these extremes. Its state is left as it was."""
    spare_dims = [dim for dim, size in enumerate(low.shape) if size == 1]
    x = torch.cat([low, high], spare_dims[0]) if spare_dims else torch.where(-low > high, low, high)
    state = State.unobserved(low.shape, low.device)
    saved = _buffers(calculator)
    _update(calculator, x, low, high, calculator._step._replace(range_min=None, range_max=None), state)
    for buffer, old in zip(calculator.buffers(), saved, strict=True):
        buffer.copy_(old)
    return state.scale, state.zero_point


def _buffers(calculator: QParamsCalculatorBase) -> list[Tensor]:
    return [buffer.clone() for buffer in calculator.buffers()]


def _range_of(calculator: QParamsCalculatorBase, x: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    method = f"{type(calculator.range_calculator).__name__}.generate_min_max"
    low, high = returned_pair(calculator.range_calculator.generate_min_max(x), method)
    shape = group_shape(layout, x)
    return per_group(low, shape, x.device, f"{method}'s min"), per_group(
        high, shape, x.device, f"{method}'s max"
    )


def _update(
    calculator: QParamsCalculatorBase, x: Tensor, low: Tensor, high: Tensor, step: Step, state: State
) -> None:
    shape = low.shape
    batch = State.unobserved(shape, x.device)
    observe_range(low, high, step._replace(update="blend"), batch)  # widens to 0, and applies float_range
    usable = batch.min_val <= batch.max_val  # a group with no finite value keeps its state
    low, high = torch.where(usable, batch.min_val, 0.0), torch.where(usable, batch.max_val, 0.0)

    if isinstance(calculator, RunningRangeMixin):
        calculator.running_min = state.min_val.clone().view(shape)
        calculator.running_max = state.max_val.clone().view(shape)
    method = f"{type(calculator).__name__}.compute_qparams"
    scale, zero_point = returned_pair(calculator.compute_qparams(x, low, high), method)
    if isinstance(calculator, RunningRangeMixin):
        low, high = calculator.running_min, calculator.running_max

    scale = per_group(scale, shape, x.device, f"{method}'s scale")
    scale = torch.where(scale == 0, _EPS, scale)  # a group of zeros
    zero_point = (step.symmetric_zero_point or 0) if zero_point is None else zero_point
    zero_point = per_group(zero_point, shape, x.device, f"{method}'s zero point").round()
    if not is_traced():
        name = type(calculator).__name__
        _expect(
            ~usable | (low.isfinite() & high.isfinite() & (low <= high)),
            f"{name}'s range",
            "finite and in order",
        )
        _expect(~usable | (scale.isfinite() & (scale > 0)), f"{method}'s scale", "finite and positive")
        inside = (step.quant_min <= zero_point) & (zero_point <= step.quant_max)
        _expect(~usable | inside, f"{method}'s zero point", f"in [{step.quant_min}, {step.quant_max}]")

    if state.enabled is not None:
        usable = usable & (state.enabled.view(()) != 0)
    results = (low, high, scale, zero_point.to(torch.int32))
    for own, new in zip((state.min_val, state.max_val, state.scale, state.zero_point), results, strict=True):
        own.copy_(torch.where(usable, new, own.view(shape)).view(own.shape))


def _expect(valid: Tensor, what: str, rule: str) -> None:
    if not valid.all():
        raise RuntimeError(
            f"{what} must be {rule}, but is not in {int((~valid).sum())} of {valid.numel()} groups"
        )
