"""An observer's step for each group: its batch's range, the running range, and the scale and zero point.

It follows csrc/core/observer.h. A range is a pair of float32s, and (inf, -inf) if it has no values.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qk._ops.plan import Call

from .lanes import INF, divide
from .parameters import Parameter, by_value, read_single, single
from .rounding import round_float

_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


class Observer(NamedTuple):
    state: tuple[Tensor, ...]  # min, max, scale and zero point
    gain: Tensor | None
    enabled: Parameter
    settings: tuple[Parameter, ...]


def observer_of(call: Call) -> Observer:
    a, c = call.arguments, call.arguments["averaging_constant"]
    numbers = (
        *(call.job.quant_min, call.job.quant_max, a["symmetric_zero_point"] or 0),
        *(c, 1 - c),
        *(math.nan if a[end] is None else a[end] for end in ("range_min", "range_max")),
        *call.clamp,
    )
    return Observer(
        (a["min_val"], a["max_val"], a["scale"], a["zero_point"]),
        a.get("gain"),
        single(call, a["enabled"], 1),
        (single(call, a["eps"], torch.finfo(torch.float32).eps), *(by_value(float(n)) for n in numbers)),
    )


@triton.jit
def ends_of(x: tl.tensor, valid: tl.tensor) -> tl.tuple:
    """Each element as a range of its own, which is empty unless it is finite."""
    x = x.to(tl.float32)
    counts = valid & (tl.abs(x) < INF)
    return tl.where(counts, x, INF), tl.where(counts, x, -INF)


@triton.jit
def _at_least(value: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.where(value < bound, bound, value)


@triton.jit
def _at_most(value: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.where(value > bound, bound, value)


@triton.jit
def _finite(value: tl.tensor) -> tl.tensor:
    """Finite values can lie further apart than float32 can say."""
    return _at_most(_at_least(value, -_LARGEST), _LARGEST)


@triton.jit
def _times(low: tl.tensor, high: tl.tensor, gain: tl.tensor) -> tl.tuple:
    first, second = ends_of(low * gain, True), ends_of(high * gain, True)
    return tl.minimum(first[0], second[0]), tl.maximum(first[1], second[1])


@triton.jit
def _adjusted(low: tl.tensor, high: tl.tensor, ends: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    """Each of the first two `ends` replaces the batch's, unless it is NaN. Any others are a clamp's."""
    fixed = ends[:2]
    if OPTIONS.clamps:
        low, high = _at_most(_at_least(low, ends[2]), ends[3]), _at_most(_at_least(high, ends[2]), ends[3])
    if OPTIONS.relu:
        low, high = _at_least(low, 0.0), _at_least(high, 0.0)
    fixes_low, fixes_high = fixed[0] == fixed[0], fixed[1] == fixed[1]
    holds_zero = fixes_low | fixes_high | (OPTIONS.update == "blend")
    low = tl.where(fixes_low, fixed[0], tl.where(holds_zero, _at_most(low, 0.0), low))
    high = tl.where(fixes_high, fixed[1], tl.where(holds_zero, _at_least(high, 0.0), high))
    return low + 0.0, high + 0.0  # without -0, which the order of the values could decide


@triton.jit
def _average(old: tl.tensor, new: tl.tensor, weights: tl.tuple, OPTIONS: tl.constexpr) -> tl.tensor:
    if OPTIONS.update == "average":
        return _finite(old + weights[0] * _finite(new - old))
    else:
        return _finite(weights[0] * new + weights[1] * old)


@triton.jit
def _advance(
    old: tl.tuple, low: tl.tensor, high: tl.tensor, weights: tl.tuple, OPTIONS: tl.constexpr
) -> tl.tuple:
    if OPTIONS.update == "extremes":
        moved = _at_most(old[0], low), _at_least(old[1], high)
    else:
        moved = _average(old[0], low, weights, OPTIONS), _average(old[1], high, weights, OPTIONS)
    has_history = old[0] < INF
    return tl.where(has_history, moved[0], low), tl.where(has_history, moved[1], high)


@triton.jit
def _parameters(low: tl.tensor, high: tl.tensor, settings: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    eps, lowest, highest, zero_point = settings
    low, high, steps = _at_most(low, 0.0), _at_least(high, 0.0), highest - lowest
    if OPTIONS.symmetric:
        scale = _at_least(_finite(divide(_at_least(0.0 - low, high), steps * 0.5)), eps)
    else:
        scale = _at_least(divide(_finite(high - low), steps), eps)
        level = lowest - round_float(divide(low, scale), "half_even")
        zero_point = _at_most(_at_least(level, lowest), highest)
    return scale, zero_point.to(tl.int32)


@triton.jit
def step(
    observer: Observer,
    group: tl.tensor,
    exists: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    OPTIONS: tl.constexpr,
) -> tl.tuple:
    """Moves the groups on by their batch's range, if the observer is on. Gives the scales and zero points."""
    old = [tl.load(array + group, exists) for array in observer.state]
    settings = [read_single(setting).to(tl.float32) for setting in observer.settings]
    if observer.gain is not None:
        low, high = _times(low, high, tl.load(observer.gain + group, exists))
    changes, has_values = exists & (read_single(observer.enabled) != 0), low <= high
    low, high = _adjusted(
        tl.where(has_values, low, 0.0), tl.where(has_values, high, 0.0), settings[6:], OPTIONS
    )
    if OPTIONS.update != "latest":
        low, high = _advance(old, low, high, settings[4:6], OPTIONS)
        changes &= has_values
    scale, zero_point = _parameters(low, high, settings[:4], OPTIONS)

    tl.debug_barrier()  # several warps may each read the old state for themselves
    for i in tl.static_range(4):
        tl.store(observer.state[i] + group, (low, high, scale, zero_point)[i], changes)
    return tl.where(changes, scale, old[2]), tl.where(changes, zero_point, old[3])
