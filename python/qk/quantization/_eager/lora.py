"""Trains a layer and its LoRA adapters as the one weight that they will be merged into.

PEFT computes `x W' + x (BA)'`. Rounding W alone would train another model than the one that is shipped, whose
weight is the rounded W + BA. So this gives the layer that sum, formed as PEFT's `merge` forms it.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from qk._training.saving import derive
from qk.quantization._eager.interception import InterceptedForward, unchanged


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    """PEFT's wrappers, each of which holds a `base_layer` and its adapters."""
    return {
        name: m for name, m in model.named_modules() if "base_layer" in m._modules and "lora_A" in m._modules
    }


def why_unmergeable(layer: Any) -> str | None:
    if layer.lora_variant or any(layer.lora_bias.values()):
        return "it is not plain LoRA"
    return "it adapts a parameter, and not a layer" if hasattr(layer, "parameter_name") else None


def merged_weight(layer: Any) -> Tensor:
    weight: Tensor = layer.base_layer.weight
    with torch.autocast(weight.device.type, enabled=False):
        for name in _active(layer):
            weight = (weight + layer.get_delta_weight(name)).to(weight.dtype)
    return weight


def _active(layer: Any) -> list[str]:
    return (
        [] if layer.merged or layer.disable_adapters else [n for n in layer.active_adapters if n in layer.r]
    )


def _factors(layer: Any) -> list[Tensor]:
    """A and then B, for each active adapter."""
    return [
        getattr(layer, f"lora_{factor}")[name].weight
        if name in layer.lora_A
        else getattr(layer, f"lora_embedding_{factor}")[name]
        for name in _active(layer)
        for factor in "AB"
    ]


class MergingForward(InterceptedForward):
    """The wrapper's own ops stay float."""

    def __init__(self, layer: nn.Module, saves_codes: bool) -> None:
        super().__init__(layer, unchanged, None, saves_codes)
        self.merges = True

    def _forward(self, mode: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """With the hooks on, the backward pass forms the sum again in place of keeping it."""
        with mode.saver.hooks() if mode.saver else nullcontext():
            return super()._forward(mode, args, kwargs)

    def call_original(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        layer: Any = self.module
        if not (self.merges and (factors := _factors(layer))):
            return super().call_original(args, kwargs)
        if kwargs.get("adapter_names") is not None:
            raise ValueError("adapter_names= gives each row of a batch its own weight, which qk cannot round")
        base = layer.base_layer
        weight = derive(merged_weight(layer), lambda *_: merged_weight(layer), base.weight, *factors)
        y = functional_call(base, {"weight": weight}, tuple(args), tie_weights=False)
        for name in _active(layer):
            # Dropout only adds noise to an adapter's input, and the weight has already met the input itself.
            if (
                (dropout := layer.lora_dropout[name]).training
                and isinstance(dropout, nn.Dropout)
                and name in layer.lora_A
            ):
                x = args[0].to(layer.lora_A[name].weight.dtype)
                noise = layer.lora_B[name](layer.lora_A[name](dropout(x) - x))
                y = (y + noise * layer.scaling[name]).to(y.dtype)
        return y

    @torch.no_grad()
    def merge(self) -> None:
        """For good. The adapters stay, and add nothing."""
        layer: Any = self.module
        if self.merges:
            layer.base_layer.weight.copy_(merged_weight(layer))
            for factor in _factors(layer)[1::2]:
                factor.zero_()
        self.merges = False
