"""What the Quantizer's two contexts do on the way in and out, besides switching flags."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from qk._text import first_few
from qk.quantization._placement import Site
from qk.quantization.spec._coverage import lag_of


@contextmanager
def forgetting(sites: list[Site]) -> Iterator[None]:
    """Clears the ranges. A quantizer that the block does not reach gets its state back."""
    quantizers = [site.quantizer for site in sites if site.quantizer._stages.rule.keeps_range]
    saved = [[(own, own.detach().clone()) for own in (*q.buffers(), *q.parameters())] for q in quantizers]
    for quantizer in quantizers:
        quantizer._forget()
    try:
        yield
    finally:
        for quantizer, tensors in zip(quantizers, saved, strict=True):
            flags = quantizer.observer_enabled, quantizer.fake_quant_enabled
            for own, before in tensors if (quantizer.min_val == torch.inf).all() else ():
                if not any(own is flag for flag in flags):
                    own.detach().copy_(before)


def warn_of_lag(sites: list[Site]) -> None:
    if lags := [lag for site in sites if (lag := lag_of(site.quantizer))]:
        warnings.warn(
            f"calibration left ranges far from their data: {first_few(lags)}. A moving average starts at the "
            "example, and moves 1% a batch. Use calibration_mode(reset=True), which forgets the example, or "
            'a spec with range_calculator_cls="percentile"',
            stacklevel=4,
        )


def warn_of_untrained(sites: list[Site]) -> None:
    learned: dict[str, Any] = {site.name: site.quantizer.growth for site in sites if site.quantizer._learns}
    if idle := [name for name, p in learned.items() if p.grad is not None and p.grad.any() and not p.any()]:
        warnings.warn(
            f"these learned scales have gradients, but have not moved: {first_few(idle)}. Make the optimizer "
            "from the prepared model's parameters(), after prepare()",
            stacklevel=4,
        )
