"""Where a config came to nothing, or probably to something else than was meant."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from qk.quantization._names import first_few
from qk.quantization._placement import Placement
from qk.quantization.config import QuantizerConfig
from qk.quantization.config._resolve import idle_overrides


def doubts(model: nn.Module, config: QuantizerConfig, placement: Placement) -> Iterator[str]:
    sites = placement.sites
    if not sites:
        yield "nothing in the model was quantized; summary() gives the reasons"
    elif idle := idle_overrides(config, model, (owner for site in sites for owner in site.owners)):
        yield f"nothing was quantized under {first_few(idle)}; summary() gives the reasons"
    if crosswise := [site.name for site in sites if site.quantizer._crosswise]:
        yield (
            f"the spec's axis suits a weight of (out, in), but these are (in, out): {first_few(crosswise)}. "
            "Give no axis, to get each layer's output channels, or blocks along its input dimension"
        )
    biases = [f"{name} ({why})" for name, why in placement.left_float.items() if name.endswith("bias")]
    if config.quantize_bias and biases:
        yield f"quantize_bias cannot apply to {first_few(biases)}"
    freezes = any(site.schedule and site.schedule.freeze_batch_norm is not None for site in sites)
    if freezes and not placement.norms:
        yield "freeze_batch_norm has no effect, since no batch norm is folded"
