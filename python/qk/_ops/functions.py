"""The ops as typed functions that take any mix of numbers and tensors. See docs/reference/ops.md."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qk._formats import FLOAT_DTYPES
from qk._ops.arguments import (
    as_bias,
    as_integer,
    as_scale,
    as_zero_point,
    call,
    expect_dtype,
    float_element,
    output_range,
    simulated_range,
)
from qk._ops.native import _C
from qk._ops.shortcut import with_shortcut
from qk._targets import resolve


@with_shortcut
def requant(
    x: Tensor,
    input_scale: Tensor | float,
    input_zero_point: Tensor | int | None,
    output_scale: Tensor | float,
    output_zero_point: Tensor | int | None,
    *,
    axis: int | None = None,
    bias: Tensor | int | None = None,
    rounding: str | None = None,
    arithmetic: str | None = None,
    target: str | None = None,
    dtype: torch.dtype | None = None,
    quant_min: int | None = None,
    quant_max: int | None = None,
    clamp: bool = True,
    overflow: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Rescales integers: `R((x + bias - input_zero_point) * input_scale / output_scale) + output_zero_point`.

    Args:
        x: int32, int16, int8 or uint8.
        input_scale: For a layer, the activation's scale times the weight's, formed in float64.
        axis: The dimension that 1-D parameters run along.
        bias: int32, added exactly.
        rounding: The rounding mode `R`; "half_even" by default.
        arithmetic: How the product is formed; "float32" by default.
        target: A key of `qk.TARGETS`, which sets `arithmetic` and `rounding` as that runtime has them.
        dtype: int8 (the default), uint8, int16, int32, or a sub-byte dtype such as `torch.int4`.
        quant_min: With `quant_max`, the range to clamp to. For a fused ReLU, pass the output zero point.
        overflow: With `clamp=False`, "wrap" (the default) or "raise".
        out: Where to put the result. It may not overlap an input.
    """
    op = "requant"
    arithmetic, rounding = resolve(target, arithmetic, rounding)
    return call(
        op,
        out,
        x,
        as_scale(op, "input_scale", input_scale, x),
        as_zero_point(op, "input_zero_point", input_zero_point, x),
        as_scale(op, "output_scale", output_scale, x),
        as_zero_point(op, "output_zero_point", output_zero_point, x),
        axis=axis,
        bias=as_bias(op, "bias", bias, x),
        rounding=rounding,
        arithmetic=arithmetic,
        clamp=clamp,
        overflow=overflow,
        **output_range(op, dtype, quant_min, quant_max, clamp),
    )


@with_shortcut
def requant_fixed(
    x: Tensor,
    multiplier: Tensor | int,
    shift: Tensor | int,
    input_zero_point: Tensor | int | None = None,
    output_zero_point: Tensor | int | None = None,
    *,
    axis: int | None = None,
    bias: Tensor | int | None = None,
    rounding: str | None = None,
    double_round: bool = False,
    dtype: torch.dtype | None = None,
    quant_min: int | None = None,
    quant_max: int | None = None,
    clamp: bool = True,
    overflow: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`requant` by the ratio `multiplier / 2**shift`, as TOSA's RESCALE takes it.

    Args:
        multiplier: In [0, 2**31).
        shift: In [0, 62].
        rounding: "half_up" by default, or "half_away" with `double_round`.
        double_round: Round the product at bit 31 first, as gemmlowp does.

    The other arguments are `requant`'s.
    """
    op = "requant_fixed"
    return call(
        op,
        out,
        x,
        as_integer(op, "multiplier", multiplier, x),
        as_integer(op, "shift", shift, x),
        as_zero_point(op, "input_zero_point", input_zero_point, x),
        as_zero_point(op, "output_zero_point", output_zero_point, x),
        axis=axis,
        bias=as_bias(op, "bias", bias, x),
        rounding=rounding,
        double_round=double_round,
        clamp=clamp,
        overflow=overflow,
        **output_range(op, dtype, quant_min, quant_max, clamp),
    )


def quantize_multiplier(ratio: float) -> tuple[int, int]:
    """The `(multiplier, shift)` that the fixed-point arithmetics use for `input_scale / output_scale`."""
    ratio = float(ratio)
    if not (math.isfinite(ratio) and ratio >= 0):
        raise RuntimeError(f"qk.quantize_multiplier: ratio is {ratio}, but must be finite and not negative")
    return _C.quantize_multiplier(ratio)


@with_shortcut
def quant(
    x: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int | None = None,
    *,
    axis: int | None = None,
    block_size: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    quant_min: int | None = None,
    quant_max: int | None = None,
    rounding: str = "half_even",
    divide: bool = False,
    out: Tensor | None = None,
    element: str | None = None,
) -> Tensor:
    """Floats to integers: `clamp(R(x / scale) + zero_point, quant_min, quant_max)`. NaN gives the zero point.

    Args:
        x: float32, bfloat16, float16 or float64.
        axis: The dimension that 1-D parameters run along.
        block_size: For each dimension, how many elements share a parameter; -1 for all of them.
        dtype: int8 (the default), uint8, int16, int32, or a sub-byte dtype such as `torch.int4`.
        divide: Divide by the scale, as ONNX does. Otherwise multiply by its reciprocal, as torch does.
        out: Where to put the result. It may not overlap an input.
        element: "e4m3", "e5m2", "e2m3", "e3m2" or "e2m1", to round to that float and give its codes, a byte
            each. A float8 or float4 `dtype` does the same.
    """
    op = "quant"
    element = float_element(op, dtype, element)
    return call(
        op,
        out,
        x,
        as_scale(op, "scale", scale, x),
        as_zero_point(op, "zero_point", zero_point, x),
        axis=axis,
        block_size=block_size,
        rounding=rounding,
        divide=divide,
        element=element,
        **output_range(op, None if dtype in FLOAT_DTYPES else dtype, quant_min, quant_max),
    )


@with_shortcut
def dequant(
    x: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int | None = None,
    *,
    axis: int | None = None,
    block_size: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    element: str | None = None,
) -> Tensor:
    """Integers to floats: `(x - zero_point) * scale`, with the difference exact.

    `x` is int8, uint8, int16, int32 or float8, or else the uint8 codes of `element`. `dtype` is float32 (the
    default), bfloat16, float16 or float64. The other arguments are `quant`'s.
    """
    op = "dequant"
    expect_dtype(op, dtype, (torch.float32, torch.bfloat16, torch.float16, torch.float64))
    return call(
        op,
        out,
        x,
        as_scale(op, "scale", scale, x),
        as_zero_point(op, "zero_point", zero_point, x),
        axis=axis,
        block_size=block_size,
        dtype=dtype,
        element=element,
    )


@with_shortcut
def fake_quant(
    x: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | float | None = None,
    quant_min: int | None = None,
    quant_max: int | None = None,
    *,
    axis: int | None = None,
    block_size: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    rounding: str = "half_even",
    divide: bool = False,
    element: str | None = None,
) -> Tensor:
    """`dequant(quant(x))` in one pass, in x's dtype. NaN stays NaN.

    The gradient passes straight through where the value was in range. A `scale`, or a float `zero_point`,
    that requires grad gets LSQ's gradient.

    Args:
        zero_point: A float one is rounded to even.
        quant_min: With `quant_max`, the range; by default that of `dtype`, and so -128 and 127.
        dtype: What to simulate: int8, uint8, int16, a sub-byte dtype such as `torch.int4`, float8 or float4.

    The other arguments are `quant`'s.
    """
    op = "fake_quant"
    element = float_element(op, dtype, element)
    if element is not None:
        if dtype is not None and dtype not in FLOAT_DTYPES:
            raise RuntimeError(f"qk.{op}: dtype is {dtype}, but element is {element!r}")
        dtype = None
    return call(
        op,
        None,
        x,
        as_scale(op, "scale", scale, x),
        as_zero_point(op, "zero_point", zero_point, x),
        *simulated_range(dtype, quant_min, quant_max),
        axis=axis,
        block_size=block_size,
        rounding=rounding,
        divide=divide,
        element=element,
    )
