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
from qk.quantization._eager.override import Override


def is_adapted(module: nn.Module) -> bool:
    """Whether it is one of PEFT's wrappers, which holds a `base_layer` and its adapters."""
    return "base_layer" in module._modules and "lora_A" in module._modules


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if is_adapted(module)}


def target_of(layer: Any) -> tuple[nn.Module, str]:
    """The module and the name of the adapted weight. A mixture's experts have a wrapper for each stack."""
    return layer.get_base_layer(), getattr(layer, "parameter_name", "weight")


def merged_weight(layer: Any) -> Tensor:
    weight: Tensor = getattr(*target_of(layer))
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


class SkippingForward(Override):
    """For tracing the experts in a wrapper. PEFT would hide their weight behind a parametrization."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.module.get_submodule("base_layer")(*args, **kwargs)


class MergingForward(InterceptedForward):
    """The wrapper's own ops stay float."""

    def __init__(self, layer: nn.Module, saves_codes: bool) -> None:
        super().__init__(layer, unchanged, None, saves_codes)
        self.merges = True  # as format version 2 does
        self.is_spent = False  # `merge` has been called

    def _forward(self, mode: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """With the hooks on, the backward pass forms the sum again in place of keeping it."""
        with mode.saver.hooks() if mode.saver else nullcontext():
            return super()._forward(mode, args, kwargs)

    def call_original(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        layer: Any = self.module
        if self.is_spent:
            return layer.base_layer(*args, **kwargs)
        if not (self.merges and _active(layer)):
            return super().call_original(args, kwargs)
        if kwargs.get("adapter_names") is not None:
            raise ValueError("adapter_names= gives each row of a batch its own weight, which qk cannot round")
        for factor in (*layer.lora_A.values(), *layer.lora_B.values()):
            if hasattr(factor, "unshard"):  # an FSDP unit that is never called; the backward pass reshards it
                factor.unshard()

        owner, name = target_of(layer)
        weight = derive(
            merged_weight(layer), lambda *_: merged_weight(layer), getattr(owner, name), *_factors(layer)
        )
        base, path = layer.base_layer, name
        while base is not owner:
            base, path = base.base_layer, f"base_layer.{path}"
        given = {key: value for key, value in kwargs.items() if key != "adapter_names"}
        y = functional_call(layer.base_layer, {path: weight}, tuple(args), given, tie_weights=False)
        return self._with_dropout(layer, args, y)

    @staticmethod
    def _with_dropout(layer: Any, args: Sequence[Any], y: Tensor) -> Tensor:
        """It only adds noise to an adapter's input, and the weight has already met the input itself."""
        for name in (name for name in _active(layer) if name in layer.lora_A):
            if isinstance(dropout := layer.lora_dropout[name], nn.Dropout) and dropout.training:
                x = args[0].to(layer.lora_A[name].weight.dtype)
                noise = layer.lora_B[name](layer.lora_A[name](dropout(x) - x))
                y = (y + noise * layer.scaling[name]).to(y.dtype)
        return y

    @torch.no_grad()
    def merge(self) -> None:
        """For good. The adapters stay, at zero, so that a state which has them apart can still be loaded."""
        if self.merges:
            getattr(*target_of(self.module)).copy_(merged_weight(self.module))
            for factor in _factors(self.module)[1::2]:
                factor.zero_()
            # PEFT's own forward would put a parametrization on one that holds integers.
            self.merges, self.is_spent = False, hasattr(self.module, "parameter_name")
