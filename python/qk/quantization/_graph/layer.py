"""A convolution or linear layer with a quantized weight, and the batch norm that is folded into it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qk._training.fold import folded
from qk.quantization._bias import rounded_bias
from qk.quantization.spec import FakeQuantizeImplBase


@dataclass
class FunctionalNorm:
    """A call of `F.batch_norm` in the user's own code, with what folding needs of a batch norm module."""

    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor
    running_var: Tensor
    training: bool
    momentum: float
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        return nn.functional.batch_norm(x, *tensors, self.training, self.momentum, self.eps)


class Layer(nn.Module):
    """It holds no tensors: they are arguments, so they keep the names and the ties of the user's model."""

    def __init__(self, name: str, kind: str, options: dict[str, Any]) -> None:
        super().__init__()
        self.name, self.kind = name, kind
        self.options: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in options.items()
        }
        self.frozen = False  # while set, the batch norm's statistics are used and kept, even in train mode

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        quantizer: FakeQuantizeImplBase,
        norm: FunctionalNorm | None = None,
        input_quantizer: FakeQuantizeImplBase | None = None,
    ) -> Tensor:
        """Given the quantizer that `x` has been through, it rounds the bias as the integer model will."""
        if norm is None:
            weight = quantizer(weight)
        elif norm.training and not self.frozen:
            with torch.no_grad():  # gamma's gradient comes from the batch norm
                gain = quantizer._as_in_first_pass(
                    _gain(norm)
                )  # the statistics move before any recomputation
            weight = quantizer._run_folded(weight, self._along_outputs(gain, weight), unfold=True)
            return norm(self.compute(x, weight, bias))
        else:
            gain, bias = self._gain_and_shift(weight, bias, norm)
            weight = quantizer._run_folded(weight, gain, unfold=False)
        if input_quantizer is not None and bias is not None:
            bias = rounded_bias(bias, input_quantizer, quantizer)
        return self.compute(x, weight, bias)

    def compute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        name = "linear" if self.kind == "linear" else f"{self.kind}{weight.dim() - 2}d"
        y: Tensor = getattr(nn.functional, name)(x, weight, bias, **self.options)
        return y

    def fold(
        self, weight: Tensor, bias: Tensor | None, norm: FunctionalNorm | None
    ) -> tuple[Tensor, Tensor | None]:
        """The weight and bias of the one layer that equals this one and `norm` in eval mode."""
        if norm is None:
            return weight, bias
        gain, shift = self._gain_and_shift(weight, bias, norm)
        return folded(weight, gain), shift

    def _gain_and_shift(
        self, weight: Tensor, bias: Tensor | None, norm: FunctionalNorm
    ) -> tuple[Tensor, Tensor]:
        gain = _gain(norm)
        shift = gain * (-norm.running_mean if bias is None else bias - norm.running_mean)
        if norm.bias is not None:
            shift = shift + norm.bias
        return self._along_outputs(gain, weight), shift.to(weight.dtype)

    def _along_outputs(self, values: Tensor, weight: Tensor) -> Tensor:
        """One value for each output channel, shaped to multiply the weight."""
        kernel = [1] * (weight.dim() - 2)
        if self.kind != "conv_transpose":
            return values.reshape(-1, 1, *kernel)
        # This weight is (inputs, outputs of one group, ...), with the groups along its first dimension.
        if (groups := self.options["groups"]) == 1:
            return values.reshape(1, -1, *kernel)
        by_group = values.reshape(groups, 1, -1).expand(-1, weight.shape[0] // groups, -1)
        return by_group.reshape(weight.shape[0], -1, *kernel)

    def extra_repr(self) -> str:
        return ", ".join([self.kind, *(f"{name}={value}" for name, value in self.options.items())])


def _gain(norm: FunctionalNorm) -> Tensor:
    deviation = torch.sqrt(norm.running_var + norm.eps)
    return deviation.reciprocal() if norm.weight is None else norm.weight / deviation
