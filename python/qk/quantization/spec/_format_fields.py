"""A spec's fields that stand for a block format: reading them, and which format they come to."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from qk._block_formats import FORMATS, Format, format_named
from qk._formats import FLOAT_DTYPES
from qk._text import look_up, suggestion
from qk.quantization._settings import as_number, key_error
from qk.quantization.spec.fake_quantize import FakeQuantizeImplBase
from qk.quantization.spec.qscheme import QuantizationScheme

if TYPE_CHECKING:
    from qk.quantization.spec.spec import QuantizationSpec

_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Format)}


def read_format(value: Any) -> Format | None:
    """From itself, its name, or a mapping of its fields, where `base` may name one to start from."""
    if value is None or isinstance(value, Format):
        return value
    if not isinstance(value, Mapping):
        try:
            return (
                format_named(value)
                if "," in str(value) and isinstance(value, str)
                else look_up("format", value, FORMATS)
            )
        except RuntimeError as error:
            raise ValueError(str(error)) from None
    fields = dict(value)
    for key in (key for key in fields if key != "base" and key not in _DEFAULTS):
        raise key_error(key, f"unknown key {key!r}{suggestion(key, ['base', *_DEFAULTS])}")
    for key, given in value.items():
        if key == "block" and isinstance(given, list | tuple):
            fields[key] = [as_number(size) for size in given]
        elif key in ("divisor", "min_scale") and isinstance(given, str) and not given.isalpha():
            fields[key] = as_number(given)
    if (base := read_format(fields.pop("base", None))) is None and "element" not in fields:
        raise ValueError("a format needs an element, or a base")
    return dataclasses.replace(base, **fields) if base else Format(**fields)


def format_as_data(format: Format) -> Any:
    fields = {name: value for name, value in dataclasses.asdict(format).items() if value != _DEFAULTS[name]}
    return (
        format.name
        if format.name in FORMATS
        else {k: list(v) if isinstance(v, tuple) else v for k, v in fields.items()}
    )


def read_qformulation(value: Any) -> str:
    return look_up("qformulation", getattr(value, "value", value) or "zp", {"zp": "zp", "minval": "minval"})


def read_scale_dtype(value: Any) -> torch.dtype | None:
    names = dict.fromkeys(("float8_e8m0fnu", "float8_e8m0"), torch.float8_e8m0fnu)
    return look_up("scale_dtype", str(value).strip().removeprefix("torch."), names) if value else None


def format_of(spec: QuantizationSpec) -> Format | None:
    """coreai-opt's arithmetic for a float dtype or minval, but for the block. None for any other spec."""
    is_float, minval = spec.dtype in FLOAT_DTYPES, spec._own("qformulation") == "minval"
    if spec._own("scale_dtype") and not is_float:
        raise key_error("scale_dtype", "scale_dtype needs a float dtype")
    if not (is_float or minval):
        return None
    for field, is_wrong, rule in (
        ("qformulation", is_float and minval, "a float dtype takes only zp"),
        (
            "qscheme",
            is_float and spec.qscheme is not QuantizationScheme.SYMMETRIC,
            "a float dtype is symmetric",
        ),
        ("dtype", spec.n_bits > 8, "minval takes at most 8 bits"),
        ("fake_quantize_cls", spec.fake_quantize_cls is not FakeQuantizeImplBase, "it takes no plug-in here"),
    ):
        if is_wrong:
            raise key_error(field, f"{field} is {getattr(spec, field)}, but {rule}")

    fields: dict[str, Any] = {
        "rounding": spec._own("rounding"),
        "arithmetic": "divide" if spec._own("divide") else "reciprocal",
    }
    if spec._own("scale_dtype") or spec.dtype == torch.float4_e2m1fn_x2:
        return Format(spec._element.name, None, "pow2_floor", "e8m0", min_scale=2.0**-126, **fields)
    if minval:
        narrow = spec.quant_min == -spec.quant_max
        rule = "range_0" if spec.qscheme is QuantizationScheme.ASYMMETRIC else "absmax"
        fields |= {"rule": rule, "offset": "min", "narrow_range": narrow}
    return Format(spec._element.name, None, storage="input", min_scale=2.0**-23, **fields)
