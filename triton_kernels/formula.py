"""The shape that every elementwise formula has."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from qk._ops.plan import Call, dtype_name
from qk._ops.table import OPS

from .minifloats import Minifloat

# The ops' bool arguments, such as divide and relu. A kernel learns of its mask from its own arguments.
_SWITCHES = {
    name for op in OPS.values() for name, value in op.defaults.items() if isinstance(value, bool)
} - {"with_mask"}


@dataclass(frozen=True)
class Options:
    """What a formula is compiled for. Nothing here may depend on a size or on a parameter's value.

    Each bool argument of any op is an attribute too, and is False for the ops that lack it.
    """

    real: tl.dtype  # the working precision
    rounding: tl.constexpr  # a name, wrapped because Triton 3.6 cannot pass a bare string to a function
    arithmetic: str
    presplit: bool  # requant is given a multiplier and a shift, not two scales
    wrap: bool
    gated: bool  # fake_quant was given a switch
    clamps: bool  # and bounds for x
    update: str  # an observer's
    symmetric: bool
    floats: Minifloat | None  # the element, unless it is an integer
    switched_on: tuple[str, ...]

    def __getattr__(self, name: str) -> bool:
        if name not in _SWITCHES:
            raise AttributeError(name)
        return name in self.switched_on


def options_of(call: Call) -> Options:
    job = call.job
    double = "float64" in (job.arithmetic, job.dtype, dtype_name(call.inputs[0].dtype))
    return Options(
        real=tl.float64 if double else tl.float32,
        rounding=tl.constexpr(job.rounding),
        arithmetic=job.arithmetic,
        presplit="multiplier" in call.arguments,
        wrap=job.overflow != "none",
        gated=call.gate is not None,
        clamps=bool(call.clamp),
        update=job.update,
        symmetric=call.arguments.get("symmetric_zero_point") is not None,
        floats=Minifloat.of(call.floats) if call.floats else None,
        switched_on=tuple(sorted(name for name in _SWITCHES if call.arguments.get(name))),
    )


class Formula(NamedTuple):
    # (values, OPTIONS) -> fields: the work on the parameters, done once for the elements that share them
    prepare: triton.JITFunction
    # (inputs, fields, OPTIONS) -> (result, whether it was in range). That is True where no op asks for it.
    # A formula with codes adds them, and which elements have one.
    apply: triton.JITFunction
