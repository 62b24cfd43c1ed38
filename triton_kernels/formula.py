"""The shape that every elementwise formula has."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl


@dataclass(frozen=True)
class Options:
    """What a formula is compiled for. Nothing here may depend on a size or on a parameter's value."""

    real: tl.dtype  # the working precision
    rounding: tl.constexpr  # a name, wrapped because Triton 3.6 cannot pass a bare string to a function
    arithmetic: str
    divide: bool  # x / s, not x * (1 / s)
    presplit: bool  # requant is given a multiplier and a shift, not two scales
    wrap: bool
    relu: bool  # fake_quant and observe see max(x, 0)
    gated: bool  # fake_quant was given a switch
    update: str  # an observer's
    symmetric: bool


class Formula(NamedTuple):
    # (values, OPTIONS) -> fields: the work on the parameters, done once for the elements that share them
    prepare: triton.JITFunction
    # (inputs, fields, OPTIONS) -> (result, whether it was in range); the flag is True where no op asks for it
    apply: triton.JITFunction
