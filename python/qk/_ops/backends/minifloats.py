"""The floats of 8, 6 and 4 bits in plain torch, from a table of every value. This is their definition."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from qk._formats import FloatType


def _magnitudes(element: FloatType) -> list[float]:
    """What each code without a sign stands for."""
    steps, bias = 2**element.mantissa_bits, 2 ** (element.bits - element.mantissa_bits - 2) - 1
    values = []
    for code in range(2 ** (element.bits - 1)):
        exponent, mantissa = divmod(code, steps)
        value = (mantissa / steps + (exponent > 0)) * 2.0 ** (max(exponent, 1) - bias)
        is_infinity = element.name == "e5m2" and mantissa == 0
        values.append(value if value <= element.top else math.inf if is_infinity else math.nan)
    return values


def value_of(codes: Tensor, element: FloatType) -> Tensor:
    magnitudes = torch.tensor(_magnitudes(element), dtype=torch.float32, device=codes.device)
    return torch.cat([magnitudes, -magnitudes])[codes.view(torch.uint8).long() % 2**element.bits]


def code_of(t: Tensor, element: FloatType, rounding: str = "half_even") -> Tensor:
    """As uint8. NaN gets the 8-bit types' code for it, and 0 in the others."""
    finite = [value for value in _magnitudes(element) if value <= element.top]
    grid = torch.tensor(finite, dtype=torch.float32, device=t.device)
    halfway, magnitude = (grid[:-1] + grid[1:]) / 2, t.abs().contiguous()
    down, up = (
        torch.bucketize(magnitude, halfway, right=right) for right in (False, True)
    )  # alike but at a tie
    code = down if rounding == "half_down" else torch.where(down % 2 == 0, down, up)
    negative = t.signbit() & (code > 0) if rounding == "half_down" else t.signbit()
    code = code + negative * 2 ** (element.bits - 1)
    return torch.where(t.isnan(), 0x7F if element.bits == 8 else 0, code).to(torch.uint8)


def cast(t: Tensor, element: FloatType, rounding: str = "half_even") -> Tensor:
    return torch.where(t.isnan(), t, value_of(code_of(t, element, rounding), element))
