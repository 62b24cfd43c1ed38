"""gemmlowp's fixed-point functions, on which LiteRT's and TFLite Micro's integer activations are built.

A number is an int32 with some integer bits: Q0 spans [-1, 1), and Q2 spans [-4, 4). Here it is held in an
int64, so that products need no care.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

ONE = 2**31 - 1  # the nearest that Q0 has


def multiply(a: Tensor, b: Tensor | int, bits: int = 32) -> Tensor:
    """The high half of twice the product, with ties upward. The integer bits add up."""
    return ((a * b + (1 << (bits - 2))) >> (bits - 1)).clamp(max=2 ** (bits - 1) - 1)


def shift_right(a: Tensor, count: Tensor | int) -> Tensor:
    """With ties away from zero."""
    return a.sign() * ((a.abs() + ((1 << count) >> 1)) >> count)


def shift_left(a: Tensor, count: int, bits: int = 32) -> Tensor:
    return (a << count).clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def bit_length(a: Tensor) -> Tensor:
    return torch.frexp(a.double()).exponent.long()


def half_away(x: Tensor) -> Tensor:
    """C's `round`, in x's dtype."""
    whole = x.trunc()
    return whole + ((x - whole) * 2).trunc()


def multiplier_of(ratio: Tensor) -> tuple[Tensor, Tensor]:
    """A Q0 number in [1/2, 1), and the power of two to scale it by. A ratio below 2^-32 gives 0."""
    fraction, exponent = torch.frexp(ratio.double())
    multiplier = half_away(fraction * 2**31).long()
    carry = (multiplier == 2**31).long()
    multiplier, exponent = multiplier >> carry, exponent + carry
    return multiplier.where(exponent >= -31, 0), exponent.where(exponent >= -31, 0)


def scaled(a: Tensor, multiplier: Tensor, exponent: Tensor) -> Tensor:
    """`requant`'s "fixed_double" arithmetic, for a multiplier of either sign."""
    return shift_right(multiply(a << exponent.clamp(min=0), multiplier), (-exponent).clamp(min=0))


def constant(value: float, integer_bits: int = 0) -> int:
    return round(math.ldexp(value, 31 - integer_bits))


def exp(a: Tensor, integer_bits: int) -> Tensor:
    """In Q0, for a <= 0 with at most 5 integer bits.

    Write a = -1/8 + x - r, where |x| <= 1/8 and r is a multiple of 1/4. Four terms of Taylor's series give
    exp(x), and each bit of r is one more constant factor.
    """
    quarter = 1 << (29 - integer_bits)
    near = (a & (quarter - 1)) - quarter
    x = (near << integer_bits) + constant(1 / 8)
    x2 = multiply(x, x)
    higher = multiply(shift_right(multiply(x2, x2), 2) + multiply(x2, x), constant(1 / 3))
    centre = constant(math.exp(-1 / 8))
    result = centre + multiply(x + shift_right(higher + x2, 1), centre)
    for bit in range(integer_bits + 2):
        factor = constant(math.exp(-(2.0 ** (bit - 2))))
        result = multiply(result, factor).where((near - a) & (quarter << bit) != 0, result)
    return result.where(a != 0, ONE)


def _two_over_one_plus(a: Tensor) -> Tensor:
    """In Q2, for a in [0, 1): three steps of Newton's method, from the best line."""
    half = (a + ONE + 1) >> 1
    x = constant(48 / 17, 2) + multiply(half, constant(-32 / 17, 2))
    for _ in range(3):
        x = x + shift_left(multiply(x, constant(1, 2) - multiply(half, x)), 2)
    return x


def one_over_one_plus(a: Tensor) -> Tensor:
    return shift_left(_two_over_one_plus(a), 1)


def sigmoid(a: Tensor, integer_bits: int) -> Tensor:
    upper = one_over_one_plus(exp(-a.abs(), integer_bits))
    return upper.where(a > 0, ONE - upper).where(a != 0, constant(1 / 2))


def tanh(a: Tensor, integer_bits: int) -> Tensor:
    """(1 - e) / (1 + e) for e = exp(-2|a|). Reading a with one more integer bit doubles it."""
    return a.sign() * shift_left(_two_over_one_plus(exp(-a.abs(), integer_bits + 1)) - constant(1, 2), 2)
