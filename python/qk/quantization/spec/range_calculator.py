"""The first stage of a quantizer: the range of one tensor."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from qk._formats import AffineFormat
from qk._training import State, Step, observe
from qk.quantization.spec._groups import group_shape
from qk.quantization.spec._registry import Registry
from qk.quantization.spec.granularity import QuantizationGranularity


class RangeCalculatorBase(Registry, nn.Module, ABC):
    """Finds a tensor's range. A plug-in overrides `generate_min_max`.

    Args:
        granularity: The spec's, with its axis filled in.
        quantization_target: "weight" or "activation".
    """

    REGISTRY: ClassVar[dict[str, Any]] = {}
    _NOT_CALLED: ClassVar = dict.fromkeys(["forward", "_generate_min_max"], "generate_min_max")
    _IN_KERNEL: ClassVar = True  # unless a plug-in replaces `generate_min_max`

    _format: AffineFormat  # that the range is for, from the qparams calculator

    def __init__(
        self, granularity: QuantizationGranularity, quantization_target: str = "weight", **kwargs: Any
    ) -> None:
        super().__init__()
        self.granularity = granularity
        self.quantization_target = quantization_target
        self._unclaimed = set(kwargs)

    @abstractmethod
    def generate_min_max(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest value to represent, each with one element for each group.

        Here they are the extremes of the finite values, or (+inf, -inf) for a group that has none.
        """
        format = self._groups(tensor)
        observe(tensor, Step(format), state := State.unobserved(format.groups(tensor) or (1,), tensor.device))
        shape = group_shape(format, tensor)
        return state.min_val.view(shape), state.max_val.view(shape)

    def _groups(self, tensor: Tensor) -> AffineFormat:
        axis, blocks = self.granularity._layout(tensor.dim(), self.quantization_target == "weight")
        return AffineFormat.of(torch.int8, axis=axis, block_size=blocks)


@RangeCalculatorBase.register("minmax")
class MinMaxRangeCalculator(RangeCalculatorBase):
    """The least and the greatest finite value."""

    def generate_min_max(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        return super().generate_min_max(tensor)
