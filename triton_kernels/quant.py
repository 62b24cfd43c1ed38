"""quant, dequant and fake_quant."""

from __future__ import annotations

import triton
import triton.language as tl

from qk._ops.plan import Call

from . import minifloats
from .formula import Formula
from .lanes import clamp, clamp_keeping_nan, divide
from .parameters import Parameter, by_value, single
from .rounding import round_float


@triton.jit
def _factor(scale: tl.tensor, OPTIONS: tl.constexpr) -> tl.tensor:
    return scale if OPTIONS.divide else divide(tl.full((), 1, scale.dtype), scale)


@triton.jit
def over_scale(x: tl.tensor, factor: tl.tensor, OPTIONS: tl.constexpr) -> tl.tensor:
    """t = x / s, as one division or as a product with the rounded reciprocal."""
    return divide(x, factor) if OPTIONS.divide else x * factor


@triton.jit
def _before_rounding(x: tl.tensor, factor: tl.tensor, OPTIONS: tl.constexpr) -> tl.tensor:
    """The same for a t that is only rounded, with no zero to divide. csrc/core/quant.h gives the reason."""
    if (
        OPTIONS.divide
        and OPTIONS.rounding == "half_even"
        and OPTIONS.floats is None
        and x.dtype == tl.float32
    ):
        x += factor * 2.0**-30
    return over_scale(x, factor, OPTIONS)


@triton.jit
def _prepare_quant(values: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    scale, zero_point, lowest, highest = values
    return _factor(scale.to(OPTIONS.real), OPTIONS), zero_point.to(tl.int32), lowest, highest


@triton.jit
def _quant(inputs: tl.tuple, fields: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    factor, zero_point, lowest, highest = fields
    t = _before_rounding(inputs[0], factor, OPTIONS)
    if OPTIONS.floats is not None:
        TYPE: tl.constexpr = OPTIONS.floats
        return minifloats.code_of(t, TYPE), True
    else:
        # No zero point brings a value back from beyond 2^32.
        t = tl.where(t == t, clamp(t, -(2.0**32), 2.0**32), 0.0)
        return clamp(round_float(t, OPTIONS.rounding).to(tl.int64) + zero_point, lowest, highest), True


@triton.jit
def _prepare_dequant(values: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    scale, zero_point = values
    return scale.to(OPTIONS.real), zero_point.to(tl.int32)


@triton.jit
def _dequant(inputs: tl.tuple, fields: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    scale, zero_point = fields
    if OPTIONS.floats is not None:
        TYPE: tl.constexpr = OPTIONS.floats
        return minifloats.value_of(inputs[0], TYPE) * scale, True
    else:
        return (inputs[0].to(tl.int64) - zero_point).to(OPTIONS.real) * scale, True


def bounds_and_gate(call: Call) -> tuple[Parameter, ...]:
    """What `prepare_fake_quant` takes after the scale and the zero point."""
    lowest, highest = by_value(call.job.quant_min), by_value(call.job.quant_max)
    return lowest, highest, single(call, call.gate, 1), *map(by_value, call.clamp)


@triton.jit
def prepare_fake_quant(values: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    """The bounds and the zero point lie within +-2^23, so all that matters is exact in float32.

    Any values after the gate, a clamp's bounds or a gain, become the fields from the sixth on.
    """
    scale, zero_point, lowest, highest, gate = values[:5]
    if zero_point.dtype.is_floating():
        zero_point = round_float(zero_point, "half_even") + 0.0  # an integer has no -0
    REAL: tl.constexpr = OPTIONS.real
    scale = scale.to(REAL)
    fields = _factor(scale, OPTIONS), scale, zero_point.to(REAL), lowest.to(REAL), highest.to(REAL), gate != 0
    for i in tl.static_range(5, len(values)):
        fields += (values[i].to(REAL),)  # type: ignore[assignment]
    return fields


@triton.jit
def activate(x: tl.tensor, fields: tl.tuple, OPTIONS: tl.constexpr) -> tl.tensor:
    if OPTIONS.clamps:  # the sum makes -0 into +0
        return clamp_keeping_nan(x, fields[6], fields[7]) + 0.0
    else:
        return tl.where(x <= 0, 0.0, x) if OPTIONS.relu else x


@triton.jit
def gated(on: tl.tensor, off: tl.tensor, fields: tl.tuple, OPTIONS: tl.constexpr) -> tl.tensor:
    return tl.where(fields[5], on, off) if OPTIONS.gated else on


@triton.jit
def passes(x: tl.tensor, inside: tl.tensor, fields: tl.tuple, OPTIONS: tl.constexpr) -> tl.tensor:
    """Where x's gradient gets through both the range and the activation."""
    inside = gated(inside, True, fields, OPTIONS)
    if OPTIONS.clamps:
        return inside & (x > fields[6]) & (x < fields[7])
    else:
        return inside & (x > 0) if OPTIONS.relu else inside


@triton.jit
def count_steps(t: tl.tensor, fields: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    """How many steps of the scale the clamped result lies from zero, and whether it was inside the range.

    Going through the level, and not clamping R(t) itself, turns -0 into the +0 that an integer would give.
    """
    if OPTIONS.floats is not None:
        TYPE: tl.constexpr = OPTIONS.floats
        return minifloats.cast(t, TYPE, False)
    else:
        zero_point, lowest, highest = fields[2:5]
        level = round_float(t, OPTIONS.rounding) + zero_point
        clamped = clamp_keeping_nan(level, lowest, highest)
        return clamped - zero_point, clamped == level


@triton.jit
def fake_quant_and_steps(x: tl.tensor, fields: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    factor, scale = fields[:2]
    activated = activate(x, fields, OPTIONS)
    steps, inside = count_steps(_before_rounding(activated, factor, OPTIONS), fields, OPTIONS)
    return gated(steps * scale, activated, fields, OPTIONS), passes(x, inside, fields, OPTIONS), steps


@triton.jit
def _fake_quant(inputs: tl.tuple, fields: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    return fake_quant_and_steps(inputs[0], fields, OPTIONS)[:2]


QUANT = Formula(_prepare_quant, _quant)
DEQUANT = Formula(_prepare_dequant, _dequant)
FAKE_QUANT = Formula(prepare_fake_quant, _fake_quant)
