"""Conversions and small operations that give the same bits on a GPU and in Triton's interpreter."""

from __future__ import annotations

import triton
import triton.language as tl

from .launch import INTERPRETED

ON_GPU = tl.constexpr(not INTERPRETED)
INT32_MIN = tl.constexpr(-(2**31))
INT32_MAX = tl.constexpr(2**31 - 1)
INF = tl.constexpr(float("inf"))
NAN_BITS = tl.constexpr(0x7FC00000)  # Triton takes a NaN constant, which never equals itself, to have changed


@triton.jit
def bits_of(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def widen(stored: tl.tensor) -> tl.tensor:
    """The 16-bit floats become float32, and the short integers int32."""
    if stored.dtype == tl.bfloat16:
        return (stored.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif stored.dtype == tl.float16:
        return stored.to(tl.float32)
    elif stored.dtype.primitive_bitwidth < 32:
        return stored.to(tl.int32)
    else:
        return stored


@triton.jit
def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Floats round to nearest even, and integers keep their low bits."""
    if dtype == tl.bfloat16 and not ON_GPU:  # by hand, since the interpreter truncates
        bits = value.to(tl.uint32, bitcast=True)
        # Adding just under one half, plus the last bit kept, carries exactly when nearest-even rounds up.
        rounded = wrapping_add(bits, 0x7FFF + (bits >> 16 & 1)) >> 16
        return tl.where(value == value, rounded, 0x7FC0).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return value.to(dtype)


@triton.jit
def wrapping_add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.add(a, b, sanitize_overflow=False)


@triton.jit
def clamp(value: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    """What becomes of NaN depends on Triton's version, so a caller that can meet one must say."""
    return tl.minimum(tl.maximum(value, lowest), highest)


@triton.jit
def clamp_keeping_nan(value: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    if ON_GPU:
        return tl.minimum(tl.maximum(value, lowest, tl.PropagateNan.ALL), highest, tl.PropagateNan.ALL)
    else:
        return tl.where(value == value, clamp(value, lowest, highest), value)


@triton.jit
def saturate_int32(whole: tl.tensor) -> tl.tensor:
    """For an int64, or a float with no fraction."""
    if whole.dtype == tl.float32:  # which cannot hold INT32_MAX
        return tl.where(whole < 2.0**31, tl.maximum(whole, -(2.0**31)).to(tl.int32), INT32_MAX)
    else:
        return clamp(whole, tl.full((), INT32_MIN, whole.dtype), tl.full((), INT32_MAX, whole.dtype)).to(
            tl.int32
        )


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded. On a GPU, `/` is that only for float64."""
    return a / b if b.dtype == tl.float64 else tl.div_rn(a, b)


@triton.jit
def with_sign_of(t: tl.tensor, magnitude: tl.tensor) -> tl.tensor:
    BITS: tl.constexpr = tl.int64 if t.dtype == tl.float64 else tl.int32
    sign = t.to(BITS, bitcast=True) & -(1 << (BITS.primitive_bitwidth - 1))
    return (magnitude.to(BITS, bitcast=True) | sign).to(t.dtype, bitcast=True)
