"""How a range of floats is laid over the integers."""

from __future__ import annotations

from qk.quantization._settings import Choice


class QuantizationScheme(Choice):
    """docs/reference/configs.md gives the scale and zero point of each."""

    SYMMETRIC = "symmetric"
    SYMMETRIC_WITH_CLIPPING = "symmetric_with_clipping"
    ASYMMETRIC = "asymmetric"
