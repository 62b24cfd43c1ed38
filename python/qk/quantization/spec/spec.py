"""How one tensor is quantized."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Literal

import torch
from pydantic import SerializeAsAny, field_validator

from qk.quantization._names import look_up
from qk.quantization._settings import Value, as_number
from qk.quantization.spec._registry import Registry
from qk.quantization.spec.fake_quantize import FakeQuantizeImplBase
from qk.quantization.spec.granularity import (
    PerChannelGranularity,
    PerTensorGranularity,
    QuantizationGranularity,
    _read_granularity,
)
from qk.quantization.spec.qparams_calculator import QParamsCalculatorBase
from qk.quantization.spec.qscheme import QuantizationScheme
from qk.quantization.spec.range_calculator import MinMaxRangeCalculator, RangeCalculatorBase

_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "int8": 8, "uint8": 8, "int16": 16}
_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _BITS}
_PLUGINS: dict[str, type[Registry]] = {
    "qparam_calculator_cls": QParamsCalculatorBase,
    "range_calculator_cls": RangeCalculatorBase,
    "fake_quantize_cls": FakeQuantizeImplBase,
}
_FLOAT32_MAX = torch.finfo(torch.float32).max


def _dtype_name(dtype: object) -> str:
    return str(dtype).strip().lower().removeprefix("torch.")


class QuantizationSpec(Value):
    """How one tensor is quantized. The default is int8, symmetric, per tensor.

    Args:
        dtype: int2, uint2, int4, uint4, int8, uint8 or int16, as a torch dtype or its name.
        float_range: A `(min, max)` to use in place of the observed one. Either end may be None.
        qparam_calculator_cls: "static", "moving_average", "global_minmax", "dynamic" or a plug-in. The
            default is static for weights and a moving average for activations, or dynamic where their
            groups change with the batch.
        range_calculator_cls: "minmax" or a plug-in.
        fake_quantize_cls: "default" or a plug-in.

    The fields that a subclass adds are passed to the constructors of the last three.
    """

    _UNSUPPORTED: ClassVar = {"qformulation": "zp", "scale_dtype": None}

    dtype: torch.dtype = torch.int8
    qscheme: QuantizationScheme = QuantizationScheme.SYMMETRIC
    granularity: SerializeAsAny[QuantizationGranularity] = PerTensorGranularity()
    float_range: tuple[float | None, float | None] = (None, None)
    qparam_calculator_cls: type[QParamsCalculatorBase] | Literal["default"] = "default"
    range_calculator_cls: type[RangeCalculatorBase] = MinMaxRangeCalculator
    fake_quantize_cls: type[FakeQuantizeImplBase] = FakeQuantizeImplBase

    @field_validator("dtype", mode="before")
    @classmethod
    def _read_dtype(cls, value: Any) -> torch.dtype:
        return look_up("dtype", _dtype_name(value), _DTYPES)

    @field_validator("qscheme", mode="before")
    @classmethod
    def _read_qscheme(cls, value: Any) -> QuantizationScheme:
        return QuantizationScheme(value)

    @field_validator("granularity", mode="before")
    @classmethod
    def _read_granularity(cls, value: Any) -> QuantizationGranularity:
        return _read_granularity(value)

    @field_validator("float_range", mode="before")
    @classmethod
    def _read_float_range(cls, value: Any) -> tuple[float | None, float | None]:
        if value is None:
            return None, None
        if not isinstance(value, list | tuple) or len(value) != 2:
            raise ValueError(f"expected [min, max], not {value!r}")
        low, high = _range_end(value[0], -math.inf), _range_end(value[1], math.inf)
        if (low or 0) > 0 or (high or 0) < 0 or low == high == 0:
            raise ValueError(f"the range [{low}, {high}] must hold 0, and more than 0")
        return low, high

    @field_validator(*_PLUGINS, mode="before")
    @classmethod
    def _read_plugin(cls, value: Any, info: Any) -> Any:
        base = _PLUGINS[info.field_name]
        if isinstance(value, str) and value.lower() == "default" and "default" not in base.REGISTRY:
            return cls.model_fields[info.field_name].default
        return base._resolve(value)

    @property
    def n_bits(self) -> int:
        return _BITS[_dtype_name(self.dtype)]

    @property
    def target_dtype(self) -> torch.dtype:
        """The dtype of a tensor that holds these integers."""
        return self.dtype if self.n_bits > 8 else torch.int8 if self._signed else torch.uint8

    @property
    def quant_min(self) -> int:
        if not self._signed:
            return 0
        clipped = self.qscheme is QuantizationScheme.SYMMETRIC_WITH_CLIPPING
        return -self.quant_max if clipped else -self.quant_max - 1

    @property
    def quant_max(self) -> int:
        return (1 << (self.n_bits - self._signed)) - 1

    @property
    def _signed(self) -> bool:
        return _dtype_name(self.dtype).startswith("int")

    def _extra_fields(self) -> dict[str, Any]:
        return {name: value for name, value in self if name not in QuantizationSpec.model_fields}

    def _to_dict(self) -> dict[str, Any]:
        """As plain data, less the last four fields where they are at their defaults."""
        if self._extra_fields():
            raise ValueError(
                f"{type(self).__name__} adds fields to QuantizationSpec, which a file cannot hold"
            )
        fields: dict[str, Any] = {
            "dtype": _dtype_name(self.dtype),
            "qscheme": self.qscheme.value,
            "granularity": self.granularity._to_dict(),
        }
        if self.float_range != (None, None):
            fields["float_range"] = list(self.float_range)
        for name, base in _PLUGINS.items():
            if (plugin := getattr(self, name)) != QuantizationSpec.model_fields[name].default:
                fields[name] = base._key_of(plugin)
                if fields[name] is None:
                    raise ValueError(
                        f"a file cannot name {plugin.__name__} until {base.__name__}.register does"
                    )
        return fields

    def __str__(self) -> str:
        return f"{_dtype_name(self.dtype)} {self.qscheme} {self.granularity}"


def _range_end(value: Any, open_end: float) -> float | None:
    number = as_number(value)
    if number is None or number == open_end:
        return None
    if not isinstance(number, int | float) or not abs(number) <= _FLOAT32_MAX:
        raise ValueError(f"expected None or a number that float32 can hold, not {value!r}")
    return float(number)


def default_weight_quantization_spec() -> QuantizationSpec:
    """int8, symmetric, per output channel."""
    return QuantizationSpec(granularity=PerChannelGranularity())


def default_activation_quantization_spec() -> QuantizationSpec:
    """int8, symmetric, per tensor."""
    return QuantizationSpec()
