"""Which of a model's LoRA adapters are trained as merged, whether they came before `prepare()` or after."""

from __future__ import annotations

import warnings
from collections import Counter
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from qk._text import first_few
from qk.quantization._eager.lora import MergingForward, adapted_layers, is_adapted, merged_weight, target_of
from qk.quantization._eager.quantizers import Weight

if TYPE_CHECKING:
    from qk.quantization._eager.placement import EagerPlacement

_ATTRIBUTE = "_qk_adapters"
_APART = "{} rounded apart from their adapters, so merging will change what was trained"


class Adapters:
    """`weights` are those that may be rounded, and `quantized` the modules that have any quantizer."""

    def __init__(self, placement: EagerPlacement, weights: list[Weight], quantized: set[nn.Module]) -> None:
        self._placement, self._quantized = placement, quantized
        self._weights = {(weight.owner, weight.attribute): weight for weight in weights}
        uses = Counter(id(p) for _, p in placement.model.named_parameters(remove_duplicate=False))
        self._tied = {target for target in self._weights if uses[id(getattr(*target))] > 1}
        self._forwards: list[MergingForward] = []

        layers = {name: each for name, each in adapted_layers(placement.model).items() if self._rounds(each)}
        reasons = {name: self._why_apart(layer) for name, layer in layers.items()}
        self.to_merge = [layer for name, layer in layers.items() if not reasons[name]]
        if apart := [f"{name} ({reason})" for name, reason in reasons.items() if reason]:
            placement.warnings.append(f"{_APART.format('these layers are')}: {first_few(apart)}")
        with torch.no_grad():
            for layer in self.to_merge:
                self._weights[target_of(layer)].quantize(merged_weight(layer))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _watch_registrations()

    def install(self) -> None:
        _watch_registrations()
        self._forwards += (MergingForward(layer, self._placement.save_codes) for layer in self.to_merge)
        for owner, _ in self._weights:
            vars(owner)[_ATTRIBUTE] = self

    def uninstall(self) -> None:
        for forward in self._forwards:
            forward.remove()
        for owner, _ in self._weights:
            vars(owner).pop(_ATTRIBUTE, None)

    def set_merging(self, merges: bool) -> None:
        for forward in self._forwards:
            forward.merges = merges

    def merge(self) -> None:
        """Those that are still in the model."""
        modules = set(self._placement.model.modules())
        for forward in (each for each in self._forwards if each.module in modules):
            forward.merge()

    def adopt(self, layer: nn.Module) -> None:
        """A wrapper that PEFT is putting into the prepared model."""
        placement = self._placement
        if not self._rounds(layer) or any(forward.module is layer for forward in self._forwards):
            return
        is_older = placement.version < placement.newest_version
        if reason := self._why_apart(layer) or (is_older and "their checkpoint is of format version 1"):
            return warnings.warn(f"{_APART.format('layers are')}: {reason}", stacklevel=1)
        self._forwards.append(MergingForward(layer, placement.save_codes))
        placement.version = placement.newest_version = 2
        # It may come trained, so the scales follow the sum until the next context or checkpoint.
        quantizer: Any = self._weights[target_of(layer)].quantizer
        if not (quantizer._progress and quantizer._progress.context):
            quantizer.enable_observer()

    def _rounds(self, layer: nn.Module) -> bool:
        return (weight := self._weights.get(target_of(layer))) is not None and weight.quantizer is not None

    def _why_apart(self, layer: Any) -> str | None:
        if layer.lora_variant or any(layer.lora_bias.values()):
            return "it is not plain LoRA"
        if target_of(layer) in self._tied:
            return "its weight is tied to another module's"
        own = set(layer.modules()) - set(layer.base_layer.modules())
        return "its adapters are quantized too" if own & self._quantized else None


@cache
def _watch_registrations() -> None:
    """PEFT tells a layer nothing when it wraps it, so only torch can."""

    def on_registration(parent: nn.Module, name: str, module: Any) -> None:
        if (
            module is not None
            and is_adapted(module)
            and (adapters := vars(target_of(module)[0]).get(_ATTRIBUTE))
        ):
            adapters.adopt(module)

    nn.modules.module.register_module_module_registration_hook(on_registration)
