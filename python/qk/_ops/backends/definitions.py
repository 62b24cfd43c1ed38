"""The ops in plain torch. This is their definition: every other back end must give the same bits.

It is written to be read, not to be quick, and shares no arithmetic or indexing with the kernels. `a` has an
op's arguments as attributes: already checked, with names in their main spelling and defaults filled in.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qk._ops.backends import minifloats

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


@dataclass(frozen=True)
class Granularity:
    x: Tensor
    axis: int | None = None
    block_size: Sequence[int] | None = None

    def __call__(self, param: Tensor | None, dtype: torch.dtype) -> Tensor:
        """The parameter, in a shape that broadcasts against x."""
        x = self.x
        if param is None:
            return x.new_zeros((), dtype=dtype)
        if param.is_floating_point() and not dtype.is_floating_point:
            param = param.double().round()
        param = param.to(x.device, dtype)
        if param.numel() == 1:
            return param.reshape(())
        if param.dim() != x.dim():
            return param.reshape([-1 if d == (self.axis or 0) % x.dim() else 1 for d in range(x.dim())])
        for d, block in enumerate(self.block_size or ()):
            if param.shape[d] not in (1, x.shape[d]):
                param = param.index_select(d, torch.arange(x.shape[d], device=x.device) // block)
        return param

    def is_on(self, flag: Tensor | None) -> Tensor:
        return self.x.new_ones((), dtype=torch.bool) if flag is None else self(flag, torch.float64) != 0

    def owners(self, param: Tensor) -> Tensor:
        """For each element, which of the parameter's values it uses, counted in row-major order."""
        return self(torch.arange(param.numel()).view(param.shape), torch.int64).expand(self.x.shape)

    def sum_to(self, terms: Tensor, param: Tensor | None) -> Tensor:
        """For each of the parameter's values, the sum of the terms of the elements that use it."""
        if param is None:
            return terms.new_zeros((), dtype=torch.float64)
        owners = self.owners(param)
        sums = terms.new_zeros(param.numel(), dtype=torch.float64)
        return sums.index_put_((owners.flatten(),), terms.double().flatten(), accumulate=True).view(
            param.shape
        )


def _rounds_up(
    mode: str, *, inexact: Tensor, above_half: Tensor, tie: Tensor, negative: Tensor, odd: Tensor
) -> Tensor:
    """Whether a value rounds to the integer after its floor. `odd` describes the floor."""
    return {
        "half_even": above_half | (tie & odd),
        "half_away": above_half | (tie & ~negative),
        "half_up": above_half | tie,
        "toward_zero": inexact & negative,
        "floor": torch.zeros_like(inexact),
        "ceil": inexact,
    }[mode]


def round_float(t: Tensor, mode: str) -> Tensor:
    floor = t.floor()
    inexact = t > floor
    half = floor + 0.5  # exact wherever t is not an integer
    above_half, tie = inexact & (t > half), inexact & (t == half)
    return floor + _rounds_up(
        mode, inexact=inexact, above_half=above_half, tie=tie, negative=t < 0, odd=floor % 2 == 1
    )


def round_shift(value: Tensor, shift: Tensor, mode: str) -> Tensor:
    """R(value / 2^shift) in int64."""
    floor = value >> shift
    twice_rest, unit = 2 * (value - (floor << shift)), 1 << shift
    above_half, tie = twice_rest > unit, twice_rest == unit
    return floor + _rounds_up(
        mode, inexact=twice_rest > 0, above_half=above_half, tie=tie, negative=value < 0, odd=floor % 2 == 1
    )


def _working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _saturate(values: Tensor, lowest: int = INT32_MIN, highest: int = INT32_MAX) -> Tensor:
    return (values.double() if values.is_floating_point() else values).clamp(lowest, highest).long()


def _over_scale(x: Tensor, s: Tensor, divide: bool) -> Tensor:
    x = x.to(s.dtype)
    # Expanded, since torch may replace division by a single number with a product.
    return x / s.expand(x.shape).contiguous() if divide else x * (torch.ones_like(s) / s)


def quant(x: Tensor, each: Granularity, a: Any) -> Tensor:
    t = _over_scale(x, each(a.scale, _working_dtype(x.dtype)), a.divide)
    if a.floats:
        return minifloats.code_of(t, a.floats)
    r = round_float(t, a.rounding)
    level = r.double().masked_fill(r.isnan(), 0) + each(a.zero_point, torch.int64).double()
    return _saturate(level, a.quant_min, a.quant_max)


def dequant(q: Tensor, each: Granularity, a: Any, dtype: torch.dtype) -> Tensor:
    working = _working_dtype(dtype)
    if a.floats:
        return (minifloats.value_of(q, a.floats) * each(a.scale, working)).to(dtype)
    return ((q.long() - each(a.zero_point, torch.int64)).to(working) * each(a.scale, working)).to(dtype)


@dataclass(frozen=True)
class FakeQuantized:
    y: Tensor
    inside: Tensor
    dy_ds: Tensor
    dy_dz: Tensor


def fake_quant(x: Tensor, each: Granularity, a: Any) -> FakeQuantized:
    q = quant(x, each, a)
    y = torch.where(x.isnan(), x, dequant(q, each, a, x.dtype))

    s, z = each(a.scale, _working_dtype(x.dtype)), each(a.zero_point, torch.int64)
    t = _over_scale(x, s, a.divide)
    steps = torch.where(x.isnan(), t, (q - z).to(s.dtype))
    inside = t.abs() <= a.floats.top if a.floats else round_float(t, a.rounding) == steps
    return FakeQuantized(y, inside, torch.where(inside, steps - t, steps), torch.where(inside, 0, -s))


def _activate(x: Tensor, a: Any) -> tuple[Tensor, Tensor]:
    """In the working precision, and with where its gradient passes."""
    x = x.to(_working_dtype(x.dtype))
    if a.bounds:
        low, high = (x.new_tensor(bound) for bound in a.bounds)
        return x.clamp(low, high) + 0.0, (x > low) & (x < high)
    if a.relu:
        return torch.where(x <= 0, 0, x), x > 0
    return x, torch.ones_like(x, dtype=torch.bool)


def gated_fake_quant(x: Tensor, each: Granularity, a: Any) -> FakeQuantized:
    activated, passes = _activate(x, a)
    fake, on = fake_quant(activated, each, a), each.is_on(a.gate)
    y = torch.where(on, fake.y, activated).to(x.dtype)
    return FakeQuantized(y, passes & (fake.inside | ~on), fake.dy_ds, fake.dy_dz)


def folded_fake_quant(w: Tensor, each: Granularity, a: Any) -> tuple[Tensor, Tensor]:
    """The result, and where w's gradient passes."""
    gain = each(a.gain, w.dtype).expand(w.shape).contiguous()
    fake = gated_fake_quant(w * gain, each, a)
    if not a.unfold:
        return fake.y, fake.inside
    return torch.where(gain == 0, w, fake.y / gain), fake.inside | (gain == 0)


def sum_rows(terms: Tensor) -> Tensor:
    """In the order of a gain's gradient: term i goes to running sum i % 32, and those are added by halves."""
    sums = terms.new_zeros(len(terms), 32)
    for step in terms.split(32, 1):
        sums[:, : step.shape[1]] += step
    while sums.shape[1] > 1:
        sums = torch.add(*sums.chunk(2, 1))
    return sums[:, 0]


def encode(x: Tensor, each: Granularity, a: Any) -> tuple[Tensor, Tensor]:
    """The codes of gated_fake_quant's result, counted from the lowest, and which elements have one."""
    has_code = ~x.isnan() & each.is_on(a.gate)
    return torch.where(has_code, quant(_activate(x, a)[0], each, a) - a.quant_min, 0), has_code


def decode(codes: Tensor, has_code: Tensor, each: Granularity, a: Any, dtype: torch.dtype) -> Tensor:
    return dequant(codes.long() + a.quant_min, each, a, dtype).masked_fill(~has_code, torch.nan)


def quantize_multiplier(ratio: Tensor) -> tuple[Tensor, Tensor]:
    fraction, exponent = torch.frexp(ratio)
    multiplier = round_float(fraction * 2**31, "half_away").long()
    carry = multiplier >> 31
    multiplier, exponent = multiplier >> carry, exponent + carry
    tiny, huge = (ratio == 0) | (exponent < -31), exponent > 30
    return multiplier.masked_fill(tiny, 0).masked_fill(huge, INT32_MAX), (31 - exponent).masked_fill(
        tiny, 31
    ).masked_fill(huge, 1)


def accumulate(x: Tensor, bias: Tensor, input_zero_point: Tensor) -> Tensor:
    return _saturate(x.long() + bias - input_zero_point)


def scale_fixed(
    v: Tensor, multiplier: Tensor, shift: Tensor, zero_point: Tensor, arithmetic: str, rounding: str
) -> Tensor:
    """requant's result before its range is applied."""
    product = v * multiplier
    if arithmetic == "fixed_double":
        product, shift = round_shift(product, shift.clamp(max=31), "half_up"), (shift - 31).clamp(min=0)
    return _saturate(round_shift(product, shift, rounding)) + zero_point


def _ascend_level(v: Tensor, ratio: Tensor, rounding: str) -> Tensor:
    short_ratio = (ratio.view(torch.int32) & ~0x1FFF).view(torch.float32)
    return _saturate(round_float(v.float() * short_ratio, rounding), -256, 255)


def scale(
    v: Tensor, input_scale: Tensor, output_scale: Tensor, zero_point: Tensor, arithmetic: str, rounding: str
) -> Tensor:
    """requant's result before its range is applied. The scales are float64."""
    s_in, s_out = input_scale.float(), output_scale.float()
    match arithmetic:
        case "fixed" | "fixed_double":
            return scale_fixed(
                v, *quantize_multiplier(input_scale / output_scale), zero_point, arithmetic, rounding
            )
        case "ascend":
            return _ascend_level(v, s_in / s_out, rounding) + zero_point
        case "mlir":
            return _saturate(
                round_float(_over_scale(v.float() * s_in, s_out, True) + zero_point.float(), rounding)
            )
        case "qdq":
            t = _over_scale(v.float() * s_in, s_out, True)
        case "float64":
            t = v.double() * (input_scale / output_scale)
        case _:
            t = v.float() * (s_in / s_out)
    return _saturate(round_float(t, rounding)) + zero_point


def cast_deq(x: Tensor, deq: Sequence[int]) -> Tensor:
    """The values, before they are cut to bytes."""
    lanes = torch.arange(x.numel(), device=x.device).view(x.shape) % len(deq)
    word = torch.tensor(deq, device=x.device)[lanes]
    offset = ((word >> 37 & 0x1FF) ^ 0x100) - 0x100
    lowest = -128 * (word >> 46 & 1)
    return (_ascend_level(x, word.int().view(torch.float32), "half_even") + offset).clamp(
        lowest, lowest + 255
    )


def cast_half(x: Tensor, scale: float) -> Tensor:
    # torch would round the scale to float32 on its way to float16.
    half_scale: float = struct.unpack("e", struct.pack("e", scale))[0]
    return (x.float() * half_scale).clamp(-65504, 65504).half()


def add_deq_relu(a: Tensor, b: Tensor, scale: float) -> Tensor:
    y = cast_half(_saturate(a.long() + b), scale)
    return torch.where(y > 0, y, 0)
