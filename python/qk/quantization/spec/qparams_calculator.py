"""The second stage of a quantizer: from ranges to a scale and zero point."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import nn

from qk.quantization.spec._registry import Registry


class QParamsCalculatorBase(Registry, nn.Module):
    REGISTRY: ClassVar[dict[str, Any]] = {}


@QParamsCalculatorBase.register("static")
class StaticQParamsCalculator(QParamsCalculatorBase):
    pass


@QParamsCalculatorBase.register("dynamic")
class DynamicQParamsCalculator(QParamsCalculatorBase):
    pass


@QParamsCalculatorBase.register("moving_average")
class MovingAverageQParamsCalculator(QParamsCalculatorBase):
    pass


@QParamsCalculatorBase.register("global_minmax")
class GlobalMinMaxQParamsCalculator(QParamsCalculatorBase):
    pass
