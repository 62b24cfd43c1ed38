"""The first stage of a quantizer: the range of one batch."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import Tensor, nn

from qk.quantization.spec._registry import Registry
from qk.quantization.spec.granularity import QuantizationGranularity


class RangeCalculatorBase(Registry, nn.Module):
    REGISTRY: ClassVar[dict[str, Any]] = {}

    def __init__(self, granularity: QuantizationGranularity, **kwargs: Any) -> None:
        super().__init__()
        self.granularity = granularity


@RangeCalculatorBase.register("minmax")
class MinMaxRangeCalculator(RangeCalculatorBase):
    pass
