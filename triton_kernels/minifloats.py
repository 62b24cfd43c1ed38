"""The floats of 8, 6 and 4 bits. csrc/core/minifloat.h derives the arithmetic."""

from __future__ import annotations

from dataclasses import dataclass

import triton
import triton.language as tl

from qk._formats import FloatType

from .lanes import INT32_MIN, NAN_BITS, as_float, bits_of

_DOUBLING = tl.constexpr(1 << 23)  # what a factor of 2 adds to a float32's bits
_EXPONENT_FIELD = tl.constexpr(0x7F800000)


@dataclass(frozen=True)
class Minifloat:
    """Name one as a constexpr before passing it on: Triton 3.6 does not take an option's field for one."""

    top: float
    dropped_bits: int  # of float32's fraction
    sign_bit: int  # of a code
    least_normal: int  # as float32's bits
    nan_code: int

    @classmethod
    def of(cls, element: FloatType) -> Minifloat:
        bits, mantissa = element.bits, element.mantissa_bits
        least_normal = (127 + 2 - (1 << (bits - mantissa - 2))) << 23
        return cls(element.top, 23 - mantissa, 1 << (bits - 1), least_normal, 0x7F if bits == 8 else 0)


@triton.jit
def _saturated(t: tl.tensor, TYPE: tl.constexpr) -> tl.tuple:
    """|t|, at most the top, and the bits of the power of two that starts its binade. NaN gives the top."""
    a = tl.where(tl.abs(t) < TYPE.top, tl.abs(t), TYPE.top)
    return a, tl.maximum(bits_of(a) & _EXPONENT_FIELD, TYPE.least_normal)


@triton.jit
def cast(t: tl.tensor, TYPE: tl.constexpr, HALF_DOWN: tl.constexpr) -> tl.tuple:
    """The nearest value, and whether |t| was within the top."""
    a, binade = _saturated(t, TYPE)
    sign = bits_of(t) & INT32_MIN
    if HALF_DOWN:
        step = binade + (TYPE.dropped_bits - 23) * _DOUBLING
        steps = tl.ceil(a * as_float(-step + 254 * _DOUBLING) - 0.5)
        rounded = tl.where(steps > 0, as_float(bits_of(steps * as_float(step)) | sign), 0.0)
    else:
        big = as_float(binade + TYPE.dropped_bits * _DOUBLING)
        rounded = as_float(bits_of(a + big - big) | sign)
    return tl.where(t == t, rounded, t), tl.abs(t) <= TYPE.top


@triton.jit
def code_of(t: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    a, binade = _saturated(t, TYPE)
    steps = bits_of(a + as_float(binade + TYPE.dropped_bits * _DOUBLING)) & 0x1F
    magnitude = steps + ((binade - TYPE.least_normal) >> TYPE.dropped_bits)
    return tl.where(t == t, magnitude | tl.where(bits_of(t) < 0, TYPE.sign_bit, 0), TYPE.nan_code)


@triton.jit
def value_of(code: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    magnitude = code & (TYPE.sign_bit - 1)
    placed = magnitude << TYPE.dropped_bits
    step = as_float(tl.full((), TYPE.least_normal + (TYPE.dropped_bits - 23) * _DOUBLING, tl.int32))
    normal = as_float(placed + (TYPE.least_normal - _DOUBLING))
    value = tl.where(placed < _DOUBLING, magnitude.to(tl.float32) * step, normal)
    # Only the 8-bit types have codes beyond the top. e5m2's first is infinity, and all others are NaN.
    bits = tl.where(value > TYPE.top, tl.where(value == 65536.0, _EXPONENT_FIELD, NAN_BITS), bits_of(value))
    return as_float(bits | tl.where(code & TYPE.sign_bit != 0, INT32_MIN, 0))


@triton.jit
def from_e8m0(code: tl.tensor) -> tl.tensor:
    return as_float(tl.where(code == 255, NAN_BITS, tl.maximum(code << 23, _DOUBLING // 2)))
