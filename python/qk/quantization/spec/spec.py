"""How one tensor is quantized."""

from __future__ import annotations

import inspect
import math
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field, PlainValidator, SerializeAsAny, field_validator, model_validator

from qk._block_formats import Format
from qk._formats import (
    ELEMENT_DTYPES,
    ELEMENT_TYPES,
    FLOAT_DTYPES,
    ROUNDINGS,
    AffineFormat,
    ElementType,
    FloatType,
)
from qk._ops.plan import dtype_name
from qk._text import look_up
from qk.quantization._settings import Value, as_number, key_error
from qk.quantization.spec import _format_fields
from qk.quantization.spec._registry import Registry
from qk.quantization.spec.clipping import PercentileRangeCalculator
from qk.quantization.spec.fake_quantize import FakeQuantizeImplBase
from qk.quantization.spec.granularity import (
    PerChannelGranularity,
    PerTensorGranularity,
    QuantizationGranularity,
    _read_granularity,
)
from qk.quantization.spec.learned import LearnedQParamsCalculator
from qk.quantization.spec.qparams_calculator import QParamsCalculatorBase
from qk.quantization.spec.qscheme import QuantizationScheme
from qk.quantization.spec.range_calculator import MinMaxRangeCalculator, RangeCalculatorBase

_DTYPES = {
    name: ELEMENT_DTYPES[name] for name in ("int2", "uint2", "int4", "uint4", "int8", "uint8", "int16")
} | {
    "float8_e4m3fn": torch.float8_e4m3fn,
    "float8_e4m3": torch.float8_e4m3fn,
    "float8_e5m2": torch.float8_e5m2,
    "float4_e2m1fn_x2": torch.float4_e2m1fn_x2,
    "float4_e2m1fn": torch.float4_e2m1fn_x2,
}
# A subclass that is older than one of these fields may have one of its own by that name.
_NEWER = {"rounding", "divide", "format", "qformulation", "scale_dtype", "percentile"}
_PLUGINS: dict[str, type[Registry]] = {
    "qparam_calculator_cls": QParamsCalculatorBase,
    "range_calculator_cls": RangeCalculatorBase,
    "fake_quantize_cls": FakeQuantizeImplBase,
}
_FLOAT32_MAX = torch.finfo(torch.float32).max
_Rounding = Annotated[str, BeforeValidator(lambda name: look_up("rounding", name, {m: m for m in ROUNDINGS}))]


class QuantizationSpec(Value):
    """How one tensor is quantized. The default is int8, symmetric, per tensor.

    Args:
        dtype: int2, uint2, int4, uint4, int8, uint8 or int16, or float8_e4m3fn, float8_e5m2 or
            float4_e2m1fn_x2, as a torch dtype or its name.
        float_range: A `(min, max)` to use in place of the observed one. Either end may be None.
        qparam_calculator_cls: "static", "moving_average", "global_minmax", "histogram", "dynamic", "learned"
            or a plug-in. The default is static for weights. For activations it is a moving average, a
            histogram where the range calculator can read one, or dynamic where groups change with the batch.
        range_calculator_cls: "minmax", "percentile", "mse" or a plug-in.
        fake_quantize_cls: "default" or a plug-in.
        rounding: How a value between two steps is rounded: any of the ops' six modes.
        divide: Divide by the scale, as ONNX does. Otherwise multiply by its reciprocal, as torch does.
        format: A `qk.Format`, or a key of `qk.FORMATS`. It says everything, so no other field may be set.
        qformulation: "zp" counts integers from a zero point, and "minval" from the range's least value.
        scale_dtype: None, or float8_e8m0fnu for a float dtype with scales that are powers of two. float4
            always has those.
        percentile: For that range calculator, in place of 99.99.

    The fields that a subclass adds are passed to the constructors of the three classes.
    """

    dtype: torch.dtype = torch.int8
    qscheme: QuantizationScheme = QuantizationScheme.SYMMETRIC
    granularity: SerializeAsAny[QuantizationGranularity] = PerTensorGranularity()
    float_range: tuple[float | None, float | None] = (None, None)
    qparam_calculator_cls: type[QParamsCalculatorBase] | Literal["default"] = "default"
    range_calculator_cls: type[RangeCalculatorBase] = MinMaxRangeCalculator
    fake_quantize_cls: type[FakeQuantizeImplBase] = FakeQuantizeImplBase
    rounding: _Rounding = Field(default="half_even", kw_only=True)
    divide: bool = Field(default=True, kw_only=True)
    format: Annotated[Format | None, PlainValidator(_format_fields.read_format)] = Field(
        default=None, kw_only=True
    )
    qformulation: Annotated[str, BeforeValidator(_format_fields.read_qformulation)] = Field(
        default="zp", kw_only=True
    )
    scale_dtype: Annotated[torch.dtype | None, BeforeValidator(_format_fields.read_scale_dtype)] = Field(
        default=None, kw_only=True
    )
    percentile: Annotated[Annotated[float, Field(gt=50, le=100)] | None, BeforeValidator(as_number)] = Field(
        default=None, kw_only=True
    )

    _read_qscheme = field_validator("qscheme", mode="before")(lambda value: QuantizationScheme(value))
    _read_granularity = field_validator("granularity", mode="before")(_read_granularity)

    @field_validator("dtype", mode="before")
    @classmethod
    def _read_dtype(cls, value: Any) -> torch.dtype:
        return look_up("dtype", str(value).strip().lower().removeprefix("torch."), _DTYPES)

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
        return base.get_class(value) if isinstance(value, str) else base._check_subclass(value)

    @model_validator(mode="after")
    def _check_format(self) -> QuantizationSpec:
        if self._own("format") and (others := [name for name in self._changed_fields() if name != "format"]):
            raise key_error(others[0], f"{others[0]} cannot be set beside format, which says how to round")
        self._block_format()
        return self

    @model_validator(mode="after")
    def _check_calculators(self) -> QuantizationSpec:
        if self._own("percentile") and not issubclass(self.range_calculator_cls, PercentileRangeCalculator):
            raise key_error("percentile", 'percentile needs range_calculator_cls="percentile"')
        chosen = self.qparam_calculator_cls
        has_own_rounding = self._block_format() or self.fake_quantize_cls is not FakeQuantizeImplBase
        if has_own_rounding and isinstance(chosen, type) and issubclass(chosen, LearnedQParamsCalculator):
            raise key_error(
                "qparam_calculator_cls",
                "a learned scale needs qk's own rounding, to integers with a zero point",
            )
        return self

    def _own(self, name: str) -> Any:
        """A newer field's value, or its default if a subclass has taken the name."""
        taken = type(self) is not QuantizationSpec and name in self._extra_fields()
        return QuantizationSpec.model_fields[name].default if taken else getattr(self, name)

    def _block_format(self) -> Format | None:
        """What it rounds to, unless that is integers with a zero point."""
        return self._own("format") or _format_fields.format_of(self)

    @property
    def _element(self) -> ElementType | FloatType:
        format = self._own("format")
        return format._type if format else FLOAT_DTYPES.get(self.dtype) or ELEMENT_TYPES[self.dtype]

    @property
    def n_bits(self) -> int:
        return self._element.bits

    @property
    def target_dtype(self) -> torch.dtype:
        """The dtype of a tensor that holds these codes."""
        return self._element.storage

    @property
    def quant_min(self) -> int:
        if isinstance(element := self._element, FloatType):
            return -self.quant_max
        clipped = self.qscheme is QuantizationScheme.SYMMETRIC_WITH_CLIPPING
        return -self.quant_max - (not clipped) if element.is_signed else 0

    @property
    def quant_max(self) -> int:
        """For a float, its largest whole value."""
        if isinstance(element := self._element, FloatType):
            return int(element.top)
        return (1 << (self.n_bits - element.is_signed)) - 1

    def _extra_fields(self) -> dict[str, Any]:
        """A subclass's own, in its order. One that has a newer field's name is still for its plug-ins."""
        subclasses = (cls for cls in type(self).mro()[::-1] if not issubclass(QuantizationSpec, cls))
        declared = (name for cls in subclasses for name in inspect.get_annotations(cls))
        own = type(self).model_fields.keys() - (QuantizationSpec.model_fields.keys() - _NEWER)
        return {name: getattr(self, name) for name in declared if name in own}

    def _changed_fields(self) -> dict[str, Any]:
        """The fields of this class that are not at their defaults."""
        extras, fields = self._extra_fields(), QuantizationSpec.model_fields
        return {name: value for name, value in self if name not in extras and value != fields[name].default}

    def _rounding_fields(self) -> dict[str, Any]:
        """Of those, the ones that are an AffineFormat's too."""
        return {name: value for name, value in self._changed_fields().items() if name in AffineFormat._fields}

    def _to_dict(self) -> dict[str, Any]:
        if self._extra_fields():
            raise ValueError(
                f"{type(self).__name__} adds fields to QuantizationSpec, which a file cannot hold"
            )
        if self.format is not None:
            return {"format": _format_fields.format_as_data(self.format)}
        dtype, granularity = dtype_name(self.dtype), self.granularity._to_dict()
        fields: dict[str, Any] = {"dtype": dtype, "qscheme": self.qscheme.value, "granularity": granularity}
        for name, value in self._changed_fields().items():
            plain = dtype_name(value) if isinstance(value, torch.dtype) else value
            fields.setdefault(name, list(value) if isinstance(value, tuple) else plain)
            if base := _PLUGINS.get(name):
                fields[name] = next((key for key, plugin in base.REGISTRY.items() if plugin is value), None)
                if fields[name] is None:
                    raise ValueError(
                        f"a file cannot name {value.__name__} until {base.__name__}.register does"
                    )
        return fields

    def __str__(self) -> str:
        if format := self._own("format"):
            return str(format.name)
        newer = "".join(
            f" {name}={value}" for name, value in self._changed_fields().items() if name in _NEWER
        )
        return f"{dtype_name(self.dtype)} {self.qscheme} {self.granularity}{newer}"

    def __repr_args__(self) -> Any:
        """Without the newer fields where they are at their defaults. A format stands alone."""
        shown = self._changed_fields() | self._extra_fields()
        hidden = QuantizationSpec.model_fields if self._own("format") else _NEWER
        return [(name, value) for name, value in self if name in shown or name not in hidden]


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
