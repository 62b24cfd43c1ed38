"""The block formats and packings in plain torch, step by step as docs/reference/formats.md has them.

This is their definition. Tensors here have a row for each block, and are float32.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qk._block_formats import Format
from qk._formats import FLOAT_TYPES, FloatType
from qk._ops.backends import minifloats
from qk._ops.backends.definitions import round_float


def by_block(x: Tensor, format: Format) -> Tensor:
    """A view whose first half of dimensions counts blocks, and whose second lies within one."""
    counts = format._counts(x.shape)
    for dim in reversed(range(x.dim())):
        x = x.unflatten(dim, (counts[dim], -1))
    return x.permute([*range(0, x.dim(), 2), *range(1, x.dim(), 2)])


def _rows(x: Tensor, format: Format) -> Tensor:
    return by_block(x, format).reshape(math.prod(format._counts(x.shape)), -1)


def _shaped(rows: Tensor, like: Tensor, format: Format) -> Tensor:
    result = rows.new_empty(like.shape)
    blocks = by_block(result, format)
    blocks.copy_(rows.view(blocks.shape))
    return result


def _over(a: Tensor | float, b: Tensor | float, like: Tensor) -> Tensor:
    """A true division, which torch might replace with a product if b were a single number."""
    a, b = (
        torch.as_tensor(each, dtype=torch.float32, device=like.device).expand(like.shape) for each in (a, b)
    )
    return a / b.contiguous()


def _in(dtype: torch.dtype, value: Tensor) -> Tensor:
    if dtype == torch.float8_e4m3fn:
        return minifloats.cast(value, FLOAT_TYPES["e4m3"])
    return value if dtype == torch.float8_e8m0fnu else value.to(dtype).float()


def _bounds(format: Format) -> tuple[float, float]:
    element = format._type
    return (
        (-element.top, element.top)
        if isinstance(element, FloatType)
        else (element.lowest + format.narrow_range, element.highest)
    )


def _divisor(format: Format) -> float:
    lowest, highest = _bounds(format)
    return format.divisor or (highest - lowest) / (1 if format.rule.startswith("range") else 2)


def tensor_scale(x: Tensor, format: Format) -> Tensor:
    amax = x.float().abs().max()
    whole = 448 * amax.new_tensor(_divisor(format))
    g = _over(amax, whole, amax) if format.tensor_scale == "multiplier" else _over(1, amax, amax) * whole
    return torch.where(amax.isfinite(), torch.where((g == 0) | g.isinf(), 1, g), math.nan)


def _power_of_two(amax: Tensor, format: Format) -> Tensor:
    top, amax = _bounds(format)[1], amax.double()
    fraction, exponent = torch.frexp(_over_exactly(amax, top) if format.rule == "pow2_rceil" else amax)
    k = exponent - 1  # the floor of the logarithm, and the fraction is in [1/2, 1)
    if format.rule == "pow2_even":
        k += fraction >= 1 - 2.0 ** -(FLOAT_TYPES[format.element].mantissa_bits + 2)
    elif format.rule != "pow2_floor":
        k += fraction > 0.5
    if format.rule != "pow2_rceil":
        k -= math.frexp(top)[1] - 1
    powers = amax.new_tensor([2.0**n for n in range(-127, 128)])
    return powers[torch.where(amax == 0, -127, k).clamp(-127, 127) + 127].float()


def _over_exactly(a: Tensor, b: float) -> Tensor:
    """In float64, whose rounding cannot take a quotient of two float32s onto a power of two."""
    return a / torch.full_like(a, b)


def _round_integer(t: Tensor, format: Format) -> Tensor:
    if format.rounding == "add_half":
        bias = -_bounds(format)[0] if format.offset == "none" else 0
        return (t + (bias + 0.5)).floor() - bias
    if format.rounding == "half_down":
        return torch.where(t < 0, round_float(t, "half_up"), -round_float(-t, "half_up"))
    return round_float(t, format.rounding)


def _whole_scale(s: Tensor, g: Tensor | None, format: Format) -> Tensor:
    return s if g is None else s * g if format.tensor_scale == "multiplier" else _over(s, g, s)


def _restore(q: Tensor, s: Tensor, offset: Tensor | None, g: Tensor | None, format: Format) -> Tensor:
    scale = _whole_scale(s, g, format)
    if offset is None:
        return q * scale
    if format.offset == "zero_point":
        return (q - offset) * scale
    return (q - _bounds(format)[0] if format.offset == "min" else q) * scale + offset


@dataclass(frozen=True)
class Rounded:
    """In the shapes of the ops' results. Codes are bytes or small integers, and all else is float32."""

    y: Tensor
    inside: Tensor
    codes: Tensor
    scale: Tensor
    offset: Tensor | None


def _ends(rows: Tensor, a: Any) -> tuple[Tensor, Tensor]:
    if a.min_val is not None:
        return a.min_val.reshape(-1, 1), a.max_val.reshape(-1, 1)
    return rows.amin(1, keepdim=True), rows.amax(1, keepdim=True)


def round_blocks(x: Tensor, format: Format, a: Any) -> Rounded:
    rows, (lowest, highest), scale_dtype = (
        _rows(x, format).float(),
        _bounds(format),
        format._dtypes(x.dtype)[1],
    )
    as_stored_input = x.dtype if format.storage == "input" else torch.float32
    g = None
    if format.tensor_scale:
        g = tensor_scale(x, format) if a.tensor_scale is None else a.tensor_scale.to(rows).reshape(())

    # 1. The rule gives u. A block that is not finite has none.
    lo, hi = _ends(rows, a)
    finite, amax = lo.isfinite() & hi.isfinite(), torch.maximum(lo.abs(), hi.abs())
    if format.rule == "range_0":
        lo, hi = lo.clamp(max=0), hi.clamp(min=0)
    lo, hi = (lo + 0.0, hi + 0.0) if format.rule.startswith("range") else (0.0 - amax, amax)
    shifts = format.offset in ("min", "mid")
    finite = finite & (hi - lo).isfinite() if shifts else finite
    lo = torch.where(finite, lo, math.nan)
    if format.rule.startswith("pow2"):
        u = _power_of_two(amax, format)
    else:
        peak = rows.gather(1, rows.abs().argmax(1, keepdim=True))
        size = {"absmax": amax, "signed_max": peak}.get(format.rule, _in(as_stored_input, hi - lo))
        u = _over(size, _divisor(format), size)
    u = torch.where(finite, u, math.nan)

    # 2. Storage gives s.
    if g is not None:
        u = _over(u, g, u) if format.tensor_scale == "multiplier" else u * g
    if format.min_scale is not None:
        normal = torch.finfo(torch.float32 if format.storage == "e8m0" else scale_dtype).smallest_normal
        u = u.clamp(min=normal if format.min_scale == "normal" else float(format.min_scale))
    s = _in(scale_dtype, u)
    scale = _whole_scale(s, g, format)

    # 3. Arithmetic gives t.
    v = rows - lo if shifts else rows
    if format.arithmetic == "divide":
        t, vanishes = _over(v, scale, v), scale == 0
    else:
        precision = x.dtype if format.arithmetic == "reciprocal_input" else torch.float32
        over = u if format.arithmetic == "ggml" else s
        factor = _in(precision, _over(1 if g is None else _over(1, g, g), over, s))
        t, vanishes = (
            _in(precision, v * factor),
            factor.isinf() | ((u if format.arithmetic == "ggml" else scale) == 0),
        )
    t = torch.where(vanishes, v * 0 + 0.0, t)

    # 4. Round and restore.
    offset = None
    if isinstance(element := format._type, FloatType):
        q, inside = minifloats.cast(t, element, format.rounding), t.abs() <= element.top
        codes = minifloats.code_of(t, element, format.rounding)
    else:
        shift: Tensor | float = 0.0
        if format.offset == "zero_point":
            steps = _round_integer(_in(as_stored_input, torch.where(s == 0, 0, _over(lo, s, s))), format)
            shift = offset = (lowest - steps).clamp(lowest, highest)
        elif format.offset != "none":
            shift, offset = lowest, _in(scale_dtype, lo - lowest * s if format.offset == "mid" else lo)
        level = _round_integer(t, format) + shift
        q = level.clamp(lowest, highest)
        codes, inside = q.nan_to_num(0).to(element.storage), q == level
    y, counts = _restore(q, s, offset, g, format), format._counts(x.shape)
    shaped = (_shaped(each, x, format) for each in (y, inside, codes))
    return Rounded(*shaped, s.view(counts), None if offset is None else offset.view(counts))  # type: ignore[call-arg]


def stored(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Scales or offsets, in a dtype that holds them exactly. A zero point that is NaN becomes 0."""
    if dtype == torch.float8_e8m0fnu:
        return (
            torch.where(values.isnan(), 255, torch.frexp(values.double())[1] + 126)
            .to(torch.uint8)
            .view(dtype)
        )
    if dtype == torch.float8_e4m3fn:
        return minifloats.code_of(values, FLOAT_TYPES["e4m3"]).view(dtype)
    return (values if dtype.is_floating_point else values.nan_to_num(0)).to(dtype)


def block_dequant(codes: Tensor, format: Format, a: Any) -> Tensor:
    element, s = format._type, a.scale
    q = minifloats.value_of(codes, element) if isinstance(element, FloatType) else codes.float()
    s = s.view(format._dtypes(s.dtype)[1]).float().reshape(-1, 1)
    offset = None if format.offset == "none" else a.offset.float().reshape(-1, 1)
    g = None if a.tensor_scale is None else a.tensor_scale.to(s).reshape(())
    return _shaped(_restore(_rows(q, format), s, offset, g, format), codes, format)


def _regrouped(values: Tensor, bits: int, new_bits: int, length: int) -> Tensor:
    """Each row's fields as one string of bits, lowest first, and that cut into `length` new fields."""
    string = (values[..., None] >> torch.arange(bits, device=values.device) & 1).flatten(-2)
    string = torch.nn.functional.pad(string, (0, length * new_bits - string.shape[-1]))
    fields: Tensor = string.unflatten(-1, (length, new_bits))
    return (fields << torch.arange(new_bits, device=values.device)).sum(-1)


def pack(codes: Tensor, bits: int, order: str, length: int) -> Tensor:
    codes = codes.view(torch.uint8)
    if order == "halves":
        codes = codes.unflatten(-1, (-1, 2, 16)).transpose(-1, -2).flatten(-3)
    return _regrouped(codes, bits, 8, length)


def unpack(packed: Tensor, bits: int, order: str, length: int, signed: bool) -> Tensor:
    codes = _regrouped(packed, 8, bits, length)
    if order == "halves":
        codes = codes.unflatten(-1, (-1, 16, 2)).transpose(-1, -2).flatten(-3)
    return codes - (codes >> (bits - 1) << bits) if signed else codes
