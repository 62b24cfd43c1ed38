"""From a spec and a place in a model to a fake-quant module."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any

from qk.quantization.spec._formats import FormatQuantizer
from qk.quantization.spec.clipping import HistogramQParamsCalculator, can_pool
from qk.quantization.spec.fake_quantize import FakeQuantizeImplBase
from qk.quantization.spec.granularity import PerTensorGranularity
from qk.quantization.spec.learned import LearnedQParamsCalculator, LearnedQuantizer
from qk.quantization.spec.qparams_calculator import (
    DynamicQParamsCalculator,
    MovingAverageQParamsCalculator,
    RunningRangeMixin,
    StaticQParamsCalculator,
)
from qk.quantization.spec.spec import QuantizationSpec

_SHARED_FIELDS = ("dtype", "granularity", "target_dtype", "quant_min", "quant_max")


def placed(spec: QuantizationSpec, constant: bool, *axes: int | None) -> QuantizationSpec:
    """With its default calculator filled in, and an omitted axis taken from the op's `axes`.

    A weight's range is `constant`, as is a fixed one.
    """
    if spec._own("format"):
        return spec
    granularity, chosen = spec.granularity._placed(*axes), spec.qparam_calculator_cls
    splits_batch = not constant and granularity._splits_batch()
    if isinstance(chosen, str):
        pools = can_pool(spec.range_calculator_cls, isinstance(granularity, PerTensorGranularity))
        chosen = HistogramQParamsCalculator if pools else MovingAverageQParamsCalculator
        chosen = StaticQParamsCalculator if constant else chosen
        chosen = DynamicQParamsCalculator if splits_batch else chosen
    elif splits_batch and issubclass(
        chosen, RunningRangeMixin | StaticQParamsCalculator | LearnedQParamsCalculator
    ):
        raise ValueError(
            f"{chosen.__name__} keeps a scale from one batch for the next, but with {granularity} the "
            'groups of an activation belong to one batch. Use qparam_calculator_cls="dynamic"'
        )
    return spec.model_copy(update={"granularity": granularity, "qparam_calculator_cls": chosen})


def make_quantizer(
    spec: QuantizationSpec,
    is_weight: bool,
    channel_axis: int | None = None,
    reduction_axis: int | None = None,
    *,
    fixed: tuple[float, int] | None = None,
    name: str = "",
) -> FakeQuantizeImplBase:
    """The module for one tensor. `fixed` is a scale and zero point for all of it, in place of observing."""
    try:
        spec = placed(spec, is_weight or fixed is not None, channel_axis, reduction_axis)
    except ValueError as error:
        raise ValueError(f"cannot quantize {name!r}: {error}" if name else str(error)) from None

    extras, target = spec._extra_fields(), "weight" if is_weight else "activation"
    shared: dict[str, Any] = {field: getattr(spec, field) for field in _SHARED_FIELDS} | extras
    options = extras | ({"percentile": share} if (share := spec._own("percentile")) else {})
    ranges = spec.range_calculator_cls(granularity=spec.granularity, quantization_target=target, **options)
    calculator_cls: Any = DynamicQParamsCalculator if spec._own("format") else spec.qparam_calculator_cls
    calculator = calculator_cls(
        **shared, qscheme=spec.qscheme, range_calculator=ranges, float_range=spec.float_range
    )
    build: Any = spec.fake_quantize_cls
    if spec._block_format():
        build = partial(FormatQuantizer, _axes=(channel_axis, reduction_axis))
    elif isinstance(calculator, LearnedQParamsCalculator):
        build = LearnedQuantizer
    quantizer: FakeQuantizeImplBase = build(
        **shared, qparams_calculator=calculator, n_bits=spec.n_bits, _role=(spec, name, is_weight, fixed)
    )
    if unused := ranges._unclaimed & calculator._unclaimed & quantizer._unclaimed:
        warnings.warn(
            f"no plug-in's constructor takes {type(spec).__name__}'s {sorted(unused)}", stacklevel=2
        )
    return quantizer
