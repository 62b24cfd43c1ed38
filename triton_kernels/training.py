"""fake_quant with codes, back from them, and with a fold. They follow csrc/core/training.h."""

from __future__ import annotations

import triton
import triton.language as tl

from qk._ops.backends.kernels import Outputs
from qk._ops.plan import Call

from .formula import Formula
from .lanes import NAN_BITS, as_float, divide
from .quant import FAKE_QUANT, fake_quant_and_steps, gated, prepare_fake_quant


@triton.jit
def _with_codes(inputs: tl.tuple, fields: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    zero_point, lowest = fields[2:4]
    y, inside, steps = fake_quant_and_steps(inputs[0], fields, OPTIONS)
    has_code = gated(steps == steps, False, fields, OPTIONS)
    return y, inside, tl.where(has_code, steps + (zero_point - lowest), 0.0).to(tl.int32), has_code


@triton.jit
def _folded(inputs: tl.tuple, fields: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    w, gain = inputs[0], fields[6]
    y, inside = fake_quant_and_steps(w * gain, fields, OPTIONS)[:2]
    if OPTIONS.unfold:
        silent = tl.broadcast_to(gain, w.shape) == 0
        y, inside = tl.where(silent, w, divide(y, gain)), inside | silent
    return y, inside


@triton.jit
def _prepare_decode(values: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    scale, zero_point, lowest = values
    return scale.to(tl.float32), zero_point.to(tl.int32) - lowest


@triton.jit
def _decode(inputs: tl.tuple, fields: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    code, has_code = inputs
    scale, zero_point = fields
    nan = as_float(tl.full((), NAN_BITS, tl.int32))
    return tl.where(has_code, (code - zero_point).to(tl.float32) * scale, nan), True


DECODE = Formula(_prepare_decode, _decode)
_WITH_CODES = Formula(prepare_fake_quant, _with_codes)
_FOLDED = Formula(prepare_fake_quant, _folded)


def form_of_fake_quant(call: Call, outputs: Outputs) -> Formula:
    if outputs.codes is not None:
        return _WITH_CODES
    return FAKE_QUANT if call.arguments.get("gain") is None else _FOLDED
