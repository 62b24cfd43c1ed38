"""The formulas of the block formats. They follow csrc/core/blocks.h."""

from __future__ import annotations

import struct
from dataclasses import dataclass

import triton
import triton.language as tl

from qk._formats import FLOAT_TYPES, FloatType
from qk._ops.plan import Call, dtype_name

from . import minifloats
from .formula import Formula
from .lanes import INF, as_float, bits_of, clamp_keeping_nan, divide, narrow, widen, with_sign_of
from .minifloats import Minifloat
from .rounding import round_float

_E4M3 = Minifloat.of(FLOAT_TYPES["e4m3"])


@dataclass(frozen=True)
class FormatOptions:
    """What the formulas are compiled for: all of a format but its block, and the input's dtype.

    Floats are given as their bits, since Triton would take a very small constant for a float64.
    """

    floats: Minifloat | None
    lowest: float
    highest: float
    rule: str
    storage: str
    offset: str
    arithmetic: str
    rounding: tl.constexpr
    tensor_scale: str | None
    input: str
    divisor: int
    min_scale: int
    carry: int
    top_exponent: int
    gated: bool
    e4m3: Minifloat = _E4M3  # the type of some scales

    @property
    def shifts(self) -> bool:
        return self.offset in ("min", "mid")

    @property
    def spans(self) -> bool:
        return self.rule.startswith("range")

    @property
    def is_pow2(self) -> bool:
        return self.rule.startswith("pow2")


def _bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little", signed=True)


def format_options(call: Call) -> FormatOptions:
    format, job = call.format, call.job
    divisor, min_scale, carry, top_exponent = job.rule_constants
    # A power of two has an exact reciprocal, and a product is cheaper than a division.
    exact = format.storage == "e8m0" and format.arithmetic == "divide"
    return FormatOptions(
        Minifloat.of(format._type) if isinstance(format._type, FloatType) else None,
        float(job.quant_min),
        float(job.quant_max),
        format.rule,
        format.storage,
        format.offset,
        "reciprocal" if exact else format.arithmetic,
        tl.constexpr(format.rounding),
        format.tensor_scale,
        dtype_name(call.inputs[0].dtype),
        _bits(divisor),
        _bits(min_scale),
        carry,
        top_exponent,
        call.gate is not None,
    )


@triton.jit
def _constant(BITS: tl.constexpr) -> tl.tensor:
    return as_float(tl.full((), BITS, tl.int32))


@triton.jit
def _in_input(value: tl.tensor, OPTIONS: tl.constexpr) -> tl.tensor:
    if OPTIONS.input == "bfloat16":
        return widen(narrow(value, tl.bfloat16))
    else:
        return value.to(tl.float16).to(tl.float32) if OPTIONS.input == "float16" else value


@triton.jit
def _in_input_storage(value: tl.tensor, OPTIONS: tl.constexpr) -> tl.tensor:
    return _in_input(value, OPTIONS) if OPTIONS.storage == "input" else value


@triton.jit
def _in_storage(value: tl.tensor, OPTIONS: tl.constexpr) -> tl.tensor:
    if OPTIONS.storage == "e4m3":
        TYPE: tl.constexpr = OPTIONS.e4m3
        return minifloats.cast(value, TYPE, False)[0]
    else:
        return (
            value.to(tl.float16).to(tl.float32)
            if OPTIONS.storage == "float16"
            else _in_input_storage(value, OPTIONS)
        )


@triton.jit
def _clamp(value: tl.tensor, OPTIONS: tl.constexpr) -> tl.tensor:
    return clamp_keeping_nan(value, OPTIONS.lowest, OPTIONS.highest)


@triton.jit
def _round_integer(t: tl.tensor, OPTIONS: tl.constexpr) -> tl.tensor:
    if OPTIONS.rounding == "half_down":
        return with_sign_of(t, tl.abs(tl.ceil(tl.abs(t) - 0.5)))
    elif OPTIONS.rounding == "add_half":
        BIAS: tl.constexpr = -OPTIONS.lowest if OPTIONS.offset == "none" else 0.0
        return tl.floor(t + (BIAS + 0.5)) - BIAS
    else:
        return round_float(t, OPTIONS.rounding)


@triton.jit
def _whole_scale(s: tl.tensor, g: tl.tensor, OPTIONS: tl.constexpr) -> tl.tensor:
    if OPTIONS.tensor_scale is None:
        return s
    else:
        return s * g if OPTIONS.tensor_scale == "multiplier" else divide(s, g)


@triton.jit
def tensor_scale_of(amax: tl.tensor, OPTIONS: tl.constexpr) -> tl.tensor:
    whole = 448.0 * _constant(OPTIONS.divisor)
    one = tl.full((), 1, tl.float32)
    g = divide(amax, whole) if OPTIONS.tensor_scale == "multiplier" else divide(one, amax) * whole
    return tl.where((g == 0) | (g == INF), 1.0, g) - (amax - amax)


@triton.jit
def choose(low: tl.tensor, high: tl.tensor, g: tl.tensor, OPTIONS: tl.constexpr) -> tl.tuple:
    """A block's factor, S, zero point, low and m, then where its t is 0, and s.

    Under signed_max, both ends are the first element of greatest magnitude.
    """
    amax = tl.where(tl.abs(low) > tl.abs(high), tl.abs(low), tl.abs(high))
    if OPTIONS.spans:
        lo, hi = low + 0.0, high + 0.0
        if OPTIONS.rule == "range_0":
            lo, hi = tl.where(lo < 0, lo, 0.0), tl.where(hi > 0, hi, 0.0)
    else:
        lo, hi = 0.0 - amax, amax
    span, poison = hi - lo, (low - low) + (high - high)  # +0, or else NaN
    if OPTIONS.shifts:
        poison += span - span

    if OPTIONS.is_pow2:
        exponent = (tl.minimum(bits_of(amax), 0x7F800000) + OPTIONS.carry) >> 23
        u = minifloats.from_e8m0(tl.minimum(tl.maximum(exponent - OPTIONS.top_exponent, 0), 254))
    elif OPTIONS.spans:
        u = divide(_in_input_storage(span, OPTIONS), _constant(OPTIONS.divisor))
    else:
        u = divide(high if OPTIONS.rule == "signed_max" else amax, _constant(OPTIONS.divisor))
    u -= poison
    if OPTIONS.tensor_scale is not None:
        u = divide(u, g) if OPTIONS.tensor_scale == "multiplier" else u * g
    u = tl.where(u < _constant(OPTIONS.min_scale), _constant(OPTIONS.min_scale), u)
    s = _in_storage(u, OPTIONS)
    scale, lo = _whole_scale(s, g, OPTIONS), lo - poison

    if OPTIONS.arithmetic == "divide":
        vanishes = scale == 0
        factor = tl.where(vanishes, INF, scale)
    else:
        one = tl.full((), 1, tl.float32)
        factor = divide(
            one if OPTIONS.tensor_scale is None else divide(one, g), u if OPTIONS.arithmetic == "ggml" else s
        )
        if OPTIONS.arithmetic == "reciprocal_input":
            factor = _in_input(factor, OPTIONS)
        vanishes = (tl.abs(factor) == INF) | ((u if OPTIONS.arithmetic == "ggml" else scale) == 0)
        factor = tl.where(vanishes, 0.0, factor)

    zero_point, offset = tl.full((), OPTIONS.lowest if OPTIONS.shifts else 0, tl.float32), lo
    if OPTIONS.shifts:
        offset = _in_storage(lo - s * OPTIONS.lowest if OPTIONS.offset == "mid" else lo, OPTIONS)
    elif OPTIONS.offset == "zero_point":
        steps = _round_integer(_in_input_storage(tl.where(s == 0, 0.0, divide(lo, s)), OPTIONS), OPTIONS)
        zero_point = _clamp(OPTIONS.lowest - steps, OPTIONS)
        offset = zero_point
    return factor, scale, zero_point, lo, offset, vanishes, s


@triton.jit
def _prepare(values: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    """From a block's range, g and the gate. The last field is then the gate."""
    low, high, g, gate = values
    return choose(low, high, g.to(tl.float32), OPTIONS) + (gate != 0,)  # noqa: RUF005  Triton has no unpacking


@triton.jit
def _level(x: tl.tensor, fields: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    """q as a float, and whether it was left unclamped."""
    factor, _scale, zero_point, low, _offset, vanishes = fields[:6]
    v = x - low if OPTIONS.shifts else x
    t = divide(v, factor) if OPTIONS.arithmetic == "divide" else v * factor
    if OPTIONS.arithmetic == "reciprocal_input":
        t = _in_input(t, OPTIONS)
    if OPTIONS.floats is not None:
        TYPE: tl.constexpr = OPTIONS.floats
        return minifloats.cast(tl.where(vanishes, tl.abs(t), t), TYPE, OPTIONS.rounding == "half_down")
    else:
        unclamped = _round_integer(t, OPTIONS) + zero_point
        q = _clamp(unclamped, OPTIONS)
        return q, q == unclamped


@triton.jit
def _restore(
    q: tl.tensor, scale: tl.tensor, zero_point: tl.tensor, offset: tl.tensor, OPTIONS: tl.constexpr
) -> tl.tensor:
    if OPTIONS.offset == "zero_point" or OPTIONS.offset == "min":
        q -= zero_point
    return q * scale + offset if OPTIONS.shifts else q * scale


@triton.jit
def _fake_quant(inputs: tl.tuple, fields: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    q, inside = _level(inputs[0], fields, OPTIONS)
    y = _restore(q, fields[1], fields[2], fields[4], OPTIONS)
    if OPTIONS.gated:
        y, inside = tl.where(fields[7], y, inputs[0]), inside | ~fields[7]
    return y, inside


@triton.jit
def _quant(inputs: tl.tuple, fields: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    q = _level(inputs[0], fields, OPTIONS)[0]
    if OPTIONS.floats is not None:
        TYPE: tl.constexpr = OPTIONS.floats
        return minifloats.code_of(q, TYPE), True
    else:
        return tl.where(q == q, q, 0.0).to(tl.int32), True


@triton.jit
def _prepare_dequant(values: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    """A scale of 8 bits comes as its code."""
    s, offset, g = values
    if OPTIONS.storage == "e8m0":
        s = minifloats.from_e8m0(s)
    elif OPTIONS.storage == "e4m3":
        TYPE: tl.constexpr = OPTIONS.e4m3
        s = minifloats.value_of(s, TYPE)
    offset = offset.to(tl.float32)
    zero_point = offset if OPTIONS.offset == "zero_point" else tl.full((), OPTIONS.lowest, tl.float32)
    return _whole_scale(s, g.to(tl.float32), OPTIONS), zero_point, offset


@triton.jit
def _dequant(inputs: tl.tuple, fields: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    TYPE: tl.constexpr = OPTIONS.floats
    q = inputs[0].to(tl.float32) if OPTIONS.floats is None else minifloats.value_of(inputs[0], TYPE)
    return _restore(q, fields[0], fields[1], fields[2], OPTIONS), True


@triton.jit
def store_block(
    scale: tl.tensor,
    offset: tl.tensor,
    index: tl.tensor,
    exists: tl.tensor,
    chosen: tl.tuple,
    OPTIONS: tl.constexpr,
) -> None:
    """Writes block_quant's scales and offsets, from what `choose` gave."""
    m, s = chosen[4], chosen[6]
    if OPTIONS.storage == "e8m0":
        s = bits_of(s) >> 23
    elif OPTIONS.storage == "e4m3":
        TYPE: tl.constexpr = OPTIONS.e4m3
        s = minifloats.code_of(s, TYPE)
    tl.store(scale + index, narrow(s, scale.dtype.element_ty), exists)
    if OPTIONS.offset == "zero_point":
        m = tl.where(m == m, m, 0.0).to(tl.int32)
    if offset is not None:
        tl.store(offset + index, narrow(m, offset.dtype.element_ty), exists)


BLOCK_FAKE_QUANT = Formula(_prepare, _fake_quant)
BLOCK_QUANT = Formula(_prepare, _quant)
BLOCK_DEQUANT = Formula(_prepare_dequant, _dequant)
