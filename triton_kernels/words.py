"""Numbers that reach a kernel by value, without becoming part of its cache key.

Triton compiles anew for an integer that is 1, is a multiple of 16, or outgrows int32, and inside a tuple it
does so even when told not to. It also cuts a float to float32. So every number travels in odd words near
2^62, which all look alike to it.

A word has two spare low bits. With one, widening its value from 32 bits becomes a 64-bit shift by 31, which
ptxas 12.8 to 13.0 can turn into a product with -2^31.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

import triton
import triton.language as tl

_MARK = tl.constexpr(2**62 + 1)
_INDEX_BITS = tl.constexpr(58)


def pack(value: int) -> int:
    """For a value within +-2^59."""
    return 4 * value + int(_MARK.value)


@triton.jit
def unpack(word: tl.tensor) -> tl.tensor:
    return (word - _MARK) >> 2


def pack_float64(value: float) -> tuple[int, int]:
    low, high = struct.unpack("<Ii", struct.pack("<d", value))
    return pack(low), pack(high)


@triton.jit
def unpack_float64(words: tl.tuple) -> tl.tensor:
    return (unpack(words[0]) | unpack(words[1]) << 32).to(tl.float64, bitcast=True)


class Divisor(NamedTuple):
    """Divides by multiplying, since a GPU has no integer divider.

    With d <= 2^shift, let m = ceil(2^(58 + shift) / d). For n < 2^58, n * m / 2^(58 + shift) exceeds n / d by
    less than 2^-shift <= 1 / d, which is too little to reach the next integer.
    """

    number: int
    multiplier: int
    shift: int


def pack_divisor(number: int) -> Divisor:
    shift = (number - 1).bit_length()
    multiplier = -(-(1 << (_INDEX_BITS.value + shift)) // number)
    return Divisor(pack(number), pack(multiplier), pack(shift))


@triton.jit
def quotient(index: tl.tensor, divisor: Divisor) -> tl.tensor:
    high = tl.umulhi((index << (64 - _INDEX_BITS)).to(tl.uint64), unpack(divisor.multiplier).to(tl.uint64))
    return high.to(tl.int64) >> unpack(divisor.shift)


@triton.jit
def remainder(index: tl.tensor, divisor: Divisor) -> tl.tensor:
    return index - quotient(index, divisor) * unpack(divisor.number)
