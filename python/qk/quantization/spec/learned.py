"""Scales that the optimizer trains, as in Esser et al., "Learned Step Size Quantization" (2020).

The scale is that of the observed range, plus `growth / Q`, where Q is the most steps from 0 to an end. So
`growth` starts at 0 however the range was found, and is in the tensor's own units. A step of Adam, which is
about the learning rate whatever the gradient, would otherwise be as large as a whole int8 scale.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from qk._ops.autograd import refuse_torch_func
from qk._training import Rule, Stages, State, Step, fake_quant
from qk._training.state import replace
from qk.quantization.spec._coverage import Interval
from qk.quantization.spec.fake_quantize import FakeQuantizeImplBase
from qk.quantization.spec.qparams_calculator import QParamsCalculatorBase

_EPS = torch.finfo(torch.float32).eps


@QParamsCalculatorBase.register("learned")
class LearnedQParamsCalculator(QParamsCalculatorBase):
    """The range is observed until rounding starts. From then on the optimizer moves the scale."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.range_calculator.quantization_target == "activation":
            self._step = self._step._replace(update="blend")


class LearnedQuantizer(FakeQuantizeImplBase):
    """Its `scale` buffer is brought up to date with `growth` in each call, and whenever it is asked for."""

    _learns = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.growth = nn.Parameter(torch.zeros_like(self.scale))
        self._stages = _LearnedStages(self._stages.range_finder, _LearnedRule(), _round_with_gradient)

    @property
    def is_standard(self) -> bool:
        return True

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        self._settle()
        return super().calculate_qparams()

    def qparams_for(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.calculate_qparams()

    @property
    def _steps(self) -> int:
        middle = self._step.format.symmetric_zero_point
        return max(self.quant_max - (self.quant_min if middle is None else middle), 1)

    @torch.no_grad()
    def _settle(self) -> None:
        if self.min_val.numel():
            self._refresh_qparams(torch.ones_like(self.min_val, dtype=torch.bool))

    def _unclipped(self) -> Interval | None:
        self._settle()
        return super()._unclipped()

    def _forget(self) -> None:
        super()._forget()
        self.growth.detach().zero_()

    def _resize(self, shape: tuple[int, ...]) -> None:
        super()._resize(shape)
        if self.growth.shape != shape:
            with torch.inference_mode(False):
                replace(self, "growth", self.growth.new_zeros(shape))


class _LearnedRule(Rule):
    def qparams(self, module: Any, min_val: Tensor, max_val: Tensor) -> tuple[Tensor, Tensor]:
        scale, zero_point = super().qparams(module, min_val, max_val)
        growth = module.growth.detach().float().view_as(scale)
        return (scale + growth / module._steps).clamp(min=_EPS), zero_point


class _LearnedStages(Stages):
    def observe(self, module: Any, x: Tensor, step: Step, state: State) -> tuple[Tensor, Tensor]:
        qparams = super().observe(module, x, step, state)
        module._settle()
        return qparams


def _round_with_gradient(
    module: Any, x: Tensor, step: Step, scale: Tensor, zero_point: Tensor, on: Tensor
) -> Tensor:
    """The paper scales the gradient by 1 / sqrt(N Q). Q times that gives `growth` the same step of SGD."""
    refuse_torch_func("fake_quant")
    source = module.growth.float() * (module._steps / max(x.numel() // scale.numel(), 1)) ** 0.5
    return fake_quant(x, step, scale + (source - source.detach()), zero_point, on)
