"""The ways in which runtimes scale an int32 accumulator v and round it. See docs/reference/targets.md."""

from __future__ import annotations

import triton
import triton.language as tl

from .lanes import INT32_MAX, clamp, divide, saturate_int32
from .rounding import round_float, round_shift


@triton.jit
def ascend_ratio(ratio: tl.tensor) -> tl.tensor:
    """Keeps 10 bits of the mantissa."""
    return (ratio.to(tl.int32, bitcast=True) & ~0x1FFF).to(tl.float32, bitcast=True)


@triton.jit
def ascend_level(v: tl.tensor, ratio: tl.tensor, ROUNDING: tl.constexpr) -> tl.tensor:
    """A result of 9 bits."""
    return clamp(round_float(v.to(tl.float32) * ratio, ROUNDING), -256.0, 255.0).to(tl.int32)


@triton.jit
def _quantize_multiplier(ratio: tl.tensor) -> tl.tuple:
    """A float64 ratio as multiplier / 2^shift, its fraction rounded to 31 bits with ties away from zero."""
    # Rounding the float's own bits lets a fraction that reaches 1 carry into the exponent.
    DROPPED: tl.constexpr = 53 - 31
    bits = (tl.abs(ratio).to(tl.int64, bitcast=True) + (1 << (DROPPED - 1))) >> DROPPED
    exponent = (bits >> 30).to(tl.int32) - 1022
    multiplier = (bits & 0x3FFFFFFF).to(tl.int32) | 0x40000000
    tiny, huge = exponent < -31, exponent > 30
    multiplier, shift = tl.where(huge, INT32_MAX, multiplier), tl.where(huge, 1, 31 - exponent)
    return tl.where(tiny, 0, multiplier), tl.where(tiny, 31, shift)


@triton.jit
def prepare_scaling(
    first: tl.tensor, second: tl.tensor, zero_point: tl.tensor, OPTIONS: tl.constexpr
) -> tl.tuple:
    """What `scale` needs, from the two scales, or from a multiplier and a shift."""
    if OPTIONS.presplit:
        # Values on a GPU go unchecked, and a bad one must not shift too far.
        return first.to(tl.int32), clamp(second.to(tl.int32), 0, 62)
    elif OPTIONS.arithmetic == "fixed" or OPTIONS.arithmetic == "fixed_double":
        return _quantize_multiplier(divide(first.to(tl.float64), second.to(tl.float64)))
    elif OPTIONS.arithmetic == "qdq" or OPTIONS.arithmetic == "mlir":
        return first.to(tl.float32), second.to(tl.float32), zero_point.to(tl.float32)
    elif OPTIONS.arithmetic == "ascend":
        return (ascend_ratio(divide(first.to(tl.float32), second.to(tl.float32))),)
    else:
        return (divide(first.to(OPTIONS.real), second.to(OPTIONS.real)),)


@triton.jit
def scale(v: tl.tensor, scaling: tl.tuple, OPTIONS: tl.constexpr) -> tl.tensor:
    """The rounded result, saturated to int32. Only mlir's includes the zero point."""
    if OPTIONS.arithmetic == "fixed" or OPTIONS.arithmetic == "fixed_double":
        product, shift = v.to(tl.int64) * scaling[0].to(tl.int64), scaling[1].to(tl.int64)
        if OPTIONS.arithmetic == "fixed_double":
            product = round_shift(product, tl.minimum(shift, 31), "half_up")
            shift = tl.maximum(shift - 31, 0)
        return saturate_int32(round_shift(product, shift, OPTIONS.rounding))
    elif OPTIONS.arithmetic == "ascend":
        return ascend_level(v, scaling[0], OPTIONS.rounding)
    else:
        t = v.to(OPTIONS.real) * scaling[0]
        if OPTIONS.arithmetic == "qdq" or OPTIONS.arithmetic == "mlir":
            t = divide(t, scaling[1])
        if OPTIONS.arithmetic == "mlir":
            t += scaling[2]
        return saturate_int32(round_float(t, OPTIONS.rounding))
