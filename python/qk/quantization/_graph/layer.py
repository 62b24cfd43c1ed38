"""A convolution or linear layer with a quantized weight, and the batch norm that is folded into it."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from qk._training.fold import FunctionalNorm, folded, gain_of, shift_of
from qk._training.saving import unhooked
from qk.quantization._bias import rounded_bias
from qk.quantization.spec import FakeQuantizeImplBase


def _gain_and_bias(norm: FunctionalNorm, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    gain = gain_of(norm)
    return gain, shift_of(norm, gain, bias).to(weight.dtype)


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
            weight = quantizer._for_layer(weight)
        elif norm.training and not self.frozen:
            # One bad batch leaves the statistics NaN for good, and float training would go on regardless.
            gain = gain_of(norm, detached=True).nan_to_num(1, 1, 1)
            weight = quantizer._run_folded(weight, self._along_outputs(gain, weight), unfold=True)
            return unhooked(norm, self.compute(x, weight, bias))
        else:
            gain, bias = unhooked(_gain_and_bias, norm, weight, bias)
            weight = quantizer._run_folded(weight, self._along_outputs(gain, weight), unfold=False)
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
        gain, bias = _gain_and_bias(norm, weight, bias)
        return folded(weight, self._along_outputs(gain, weight)), bias

    def _along_outputs(self, values: Tensor, weight: Tensor) -> Tensor:
        """One value for each output channel, as fold.py takes a gain."""
        if self.kind != "conv_transpose":
            return values
        kernel = [1] * (weight.dim() - 2)
        # This weight is (inputs, outputs of one group, ...), with the groups along its first dimension.
        if (groups := self.options["groups"]) == 1:
            return values.reshape(1, -1, *kernel)
        by_group = values.reshape(groups, 1, -1).expand(-1, weight.shape[0] // groups, -1)
        return by_group.reshape(weight.shape[0], -1, *kernel)

    def extra_repr(self) -> str:
        return ", ".join([self.kind, *(f"{name}={value}" for name, value in self.options.items())])
