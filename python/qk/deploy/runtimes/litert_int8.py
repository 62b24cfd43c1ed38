"""The int8 activations of TFLite Micro and LiteRT, which compute in fixed point.

Each takes its input's steps from 0 as int64, and gives its output's.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from qk.deploy.runtimes import fixed_point
from qk.deploy.runtimes.fixed_point import (
    bit_length,
    multiplier_of,
    multiply,
    scaled,
    shift_left,
    shift_right,
)

if TYPE_CHECKING:
    from qk.deploy import Softmax, Table


def _in_fixed_point(steps: Tensor, scale: Tensor, integer_bits: int) -> tuple[Tensor, Tensor]:
    """The values with that many integer bits, and whether each is too large for them."""
    multiplier, exponent = multiplier_of(
        (scale.double() * 2 ** (31 - integer_bits)).clamp(max=fixed_point.ONE)
    )
    radius = ((2**integer_bits - 1) << (31 - integer_bits)) >> exponent
    return scaled(steps.clamp(-radius, radius), multiplier, exponent), steps.abs() - radius


def sigmoid(op: Table, steps: Tensor) -> Tensor:
    x, excess = _in_fixed_point(steps, op.input_grid.scale, 4)
    return shift_right(fixed_point.sigmoid(x, 4), 23).where(excess < 0, 256 * (steps > 0))


def tanh(op: Table, steps: Tensor) -> Tensor:
    x, excess = _in_fixed_point(steps, op.input_grid.scale, 4)
    return shift_right(fixed_point.tanh(x, 4), 24).where(excess < 0, 256 * (steps > 0) - 128)


def leaky_relu(op: Table, steps: Tensor) -> Tensor:
    """Both ratios are formed in float32."""
    source, result = op.input_grid.scale, op.output_grid.scale
    positive, negative = (scaled(steps, *multiplier_of(source * slope / result)) for slope in (1, op.slope))
    return positive.where(steps >= 0, negative)


def hardswish(op: Table, steps: Tensor) -> Tensor:
    """In int16 throughout: x on the output's scale, times a gate that saturates at x = -3 and 3."""

    def in_16_bits(ratio: Tensor) -> tuple[Tensor, int]:
        multiplier, exponent = multiplier_of(ratio)
        return ((multiplier + 2**15) >> 16).clamp(max=2**15 - 1), int(exponent)

    x, step = steps << 7, op.input_grid.scale / 128
    multiplier, exponent = in_16_bits(step / (3 / 32768))
    gate = multiply(shift_left(x, max(exponent - 1, 0), 16), multiplier, 16)
    gate = shift_left(gate, 1, 16) if exponent > 0 else shift_right(gate, -exponent)
    multiplier, exponent = in_16_bits(step / op.output_grid.scale)
    product = ((gate + 2**15) >> 1) * multiply(x, multiplier, 16)
    return shift_right(product.div(2**15, rounding_mode="trunc") << max(exponent, 0), max(-exponent, 0))


def softmax(op: Softmax, steps: Tensor) -> Tensor:
    """The steps count down from each row's greatest. The sum has 12 integer bits."""
    x, excess = _in_fixed_point(steps, op.input_grid.scale, 5)
    powers = fixed_point.exp(x, 5).where(excess <= 0, 0)
    total = shift_right(powers, 12).sum(-1, keepdim=True)
    length = bit_length(total)  # so that the total is (1 + fraction) * 2^(length - 20)
    reciprocal = fixed_point.one_over_one_plus((total << (32 - length)) - 2**31)
    return shift_right(multiply(reciprocal, powers), length - 20 + 23)
