"""From a spec and a place in a model to a fake-quant module."""

from __future__ import annotations

from qk.quantization.spec.fake_quantize import FakeQuantizeImplBase
from qk.quantization.spec.spec import QuantizationSpec


def make_quantizer(
    spec: QuantizationSpec,
    *,
    is_weight: bool,
    channel_axis: int | None = None,
    reduction_axis: int | None = None,
    relu: bool = False,
    fixed: tuple[float, int] | None = None,
    name: str = "",
) -> FakeQuantizeImplBase:
    raise NotImplementedError
