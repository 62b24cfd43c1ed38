"""What a prepared model quantizes, and what it does not."""

from __future__ import annotations

from qk._text import format_table
from qk.quantization._placement import Placement, Site
from qk.quantization.spec._coverage import as_text, exceeds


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
    if exceeded := [row for site in placement.sites if (row := _exceeded(site))]:
        parts.append(format_table([["range exceeded", "range", "its data"], *exceeded]))
    if placement.left_float:
        rows = [[name or "(the model)", reason] for name, reason in placement.left_float.items()]
        parts.append(format_table([["left float", "reason"], *rows]))
    return Summary("\n\n".join(parts))


def _row(site: Site) -> list[str]:
    quantizer = site.quantizer
    flags = ("on" if flag else "off" for flag in (quantizer.observer_enabled, quantizer.fake_quant_enabled))
    if (unclipped := quantizer._unclipped()) is None:
        range_ = "dynamic" if quantizer.is_dynamic else "not observed"
    else:
        range_ = as_text(unclipped) + " fixed" * quantizer.is_fixed
    return [site.name, str(quantizer.spec), range_, *flags]


def _exceeded(site: Site) -> list[str] | None:
    data = site.quantizer._data_range and site.quantizer._data_range.interval()
    if data and (unclipped := site.quantizer._unclipped()) and exceeds(data, unclipped):
        return [site.name, as_text(unclipped), as_text(data)]
    return None
