"""From a spec and a place in a model to a fake-quant module."""

from __future__ import annotations

import warnings

from qk.quantization.spec.fake_quantize import FakeQuantizeImplBase, _Role
from qk.quantization.spec.granularity import PerTensorGranularity
from qk.quantization.spec.qparams_calculator import (
    DynamicQParamsCalculator,
    MovingAverageQParamsCalculator,
    QParamsCalculatorBase,
    RunningRangeMixin,
    StatelessQParamsCalculatorBase,
    StaticQParamsCalculator,
)
from qk.quantization.spec.spec import QuantizationSpec

_SHARED_FIELDS = ("dtype", "granularity", "target_dtype", "quant_min", "quant_max")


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
    """The module for one tensor.

    Args:
        channel_axis: The op's output channels, for a per-channel spec with no axis.
        reduction_axis: The dimension that the op sums over, for a per-block spec with no axis.
        relu: Apply a ReLU first, in the same pass.
        fixed: A scale and zero point for the whole tensor, in place of observing it.
        name: For error messages.
    """
    inputs_first = is_weight and (reduction_axis, channel_axis) == (0, 1)
    crosswise = inputs_first and spec.granularity._presumes_outputs_first()
    try:
        spec = _filled_in(spec, is_weight, channel_axis, reduction_axis, fixed is not None)
    except ValueError as error:
        raise ValueError(f"cannot quantize {name!r}: {error}" if name else str(error)) from None

    extras = spec._extra_fields()
    shared = {field: getattr(spec, field) for field in _SHARED_FIELDS}
    ranges = spec.range_calculator_cls(
        granularity=spec.granularity, quantization_target="weight" if is_weight else "activation", **extras
    )
    calculator = spec.qparam_calculator_cls(  # type: ignore[operator]
        **shared, qscheme=spec.qscheme, range_calculator=ranges, float_range=spec.float_range, **extras
    )
    dynamic = isinstance(calculator, StatelessQParamsCalculatorBase) or _splits_batch(spec, is_weight)
    quantizer = spec.fake_quantize_cls(
        **shared,
        qparams_calculator=calculator,
        n_bits=spec.n_bits,
        _role=_Role(spec, name, is_weight, relu, dynamic, fixed, crosswise),
        **extras,
    )
    if unused := ranges._unclaimed & calculator._unclaimed & quantizer._unclaimed:
        warnings.warn(
            f"no plug-in's constructor takes {type(spec).__name__}'s {sorted(unused)}", stacklevel=2
        )
    return quantizer


def _filled_in(
    spec: QuantizationSpec, is_weight: bool, channel_axis: int | None, reduction_axis: int | None, fixed: bool
) -> QuantizationSpec:
    if fixed:
        return spec.model_copy(
            update={"granularity": PerTensorGranularity(), "qparam_calculator_cls": StaticQParamsCalculator}
        )
    granularity = spec.granularity._placed(channel_axis, reduction_axis)
    return spec.model_copy(
        update={"granularity": granularity, "qparam_calculator_cls": _calculator(spec, is_weight)}
    )


def _calculator(spec: QuantizationSpec, is_weight: bool) -> type[QParamsCalculatorBase]:
    chosen = spec.qparam_calculator_cls
    if isinstance(chosen, str):
        if _splits_batch(spec, is_weight):
            return DynamicQParamsCalculator
        return StaticQParamsCalculator if is_weight else MovingAverageQParamsCalculator
    if _splits_batch(spec, is_weight) and issubclass(chosen, RunningRangeMixin | StaticQParamsCalculator):
        raise ValueError(
            f"{chosen.__name__} keeps a scale from one batch for the next, but with {spec.granularity} the "
            'groups of an activation belong to one batch. Use qparam_calculator_cls="dynamic"'
        )
    return chosen


def _splits_batch(spec: QuantizationSpec, is_weight: bool) -> bool:
    return not is_weight and spec.granularity._splits_batch()
