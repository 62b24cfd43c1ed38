"""The first stage of a quantizer: the range of one tensor."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor, nn

from qk.quantization.spec._groups import extremes
from qk.quantization.spec._registry import Stage
from qk.quantization.spec.granularity import QuantizationGranularity


class RangeCalculatorBase(Stage, nn.Module, ABC):
    """Finds a tensor's range. A plug-in overrides `generate_min_max`.

    Args:
        granularity: The spec's, with its axis filled in.
        quantization_target: "weight" or "activation".
    """

    REGISTRY: ClassVar[dict[str, Any]] = {}
    _NOT_CALLED: ClassVar = dict.fromkeys(["forward", "_generate_min_max"], "generate_min_max")

    def __init__(
        self, granularity: QuantizationGranularity, quantization_target: str = "weight", **kwargs: Any
    ) -> None:
        super().__init__()
        self.granularity = granularity
        self.quantization_target = quantization_target
        self._unclaimed = set(kwargs)

    @abstractmethod
    def generate_min_max(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest value to represent, each with one element for each group."""
        return extremes(tensor, self.granularity._layout(tensor.dim(), self.quantization_target == "weight"))


@RangeCalculatorBase.register("minmax")
class MinMaxRangeCalculator(RangeCalculatorBase):
    """The least and the greatest finite value."""

    def generate_min_max(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        return super().generate_min_max(tensor)
