"""What a prepared model quantizes, and what it does not."""

from __future__ import annotations

import torch

from qk._text import format_table
from qk.quantization._placement import Placement, Site
from qk.quantization.spec import FakeQuantizeImplBase


class Summary(str):
    """Text that also shows as itself at a prompt."""

    def __repr__(self) -> str:
        return str(self)


def summarize(placement: Placement, count: int) -> Summary:
    weights = sum(site.quantizer.is_weight for site in placement.sites)
    parts = [
        f"Quantizers at step {count}: {weights} for weights, {len(placement.sites) - weights} for activations"
    ]
    if placement.sites:
        heading = ["quantizer", "spec", "range", "observer", "fake-quant"]
        parts.append(format_table([heading, *map(_row, placement.sites)]))
    if placement.left_float:
        rows = [[name or "(the model)", reason] for name, reason in placement.left_float.items()]
        parts.append(format_table([["left float", "reason"], *rows]))
    return Summary("\n\n".join(parts))


def _row(site: Site) -> list[str]:
    quantizer = site.quantizer
    flags = ("on" if flag else "off" for flag in (quantizer.observer_enabled, quantizer.fake_quant_enabled))
    return [site.name, str(quantizer.spec), _range(quantizer), *flags]


def _range(quantizer: FakeQuantizeImplBase) -> str:
    """The values that it passes without clipping, over all of its groups."""
    if quantizer.is_dynamic:
        return "dynamic"
    if not quantizer.is_fixed and not (quantizer.min_val <= quantizer.max_val).any():
        return "not observed"
    ends = [
        (end - quantizer.zero_point) * quantizer.scale for end in (quantizer.quant_min, quantizer.quant_max)
    ]
    low, high = torch.stack([ends[0].min(), ends[1].max()]).tolist()
    return f"[{low:.4g}, {high:.4g}]{' fixed' if quantizer.is_fixed else ''}"
