"""Ascend's DEQSCALE casts, modelled on the vendor's documentation and source.

They have not been compared with hardware. docs/limits.md lists what is unknown.
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qk._ops.arguments import call
from qk._ops.results import expect_out_like

__all__ = ["DeqScale", "add_deq_relu", "cast_deq", "cast_half"]

_LANES = 16
_OFFSET_BIT = 37
_SIGNED_BIT = 46


@dataclass(frozen=True)
class DeqScale:
    """The DEQSCALE register: a scale, held as float32; an offset in [-256, 255]; and int8 or uint8 output."""

    scale: float
    offset: int = 0
    signed: bool = True
    word: int = field(init=False, repr=False)
    """The 64-bit register: the scale in bits 31..0, the offset in 45..37, and the sign mode in 46."""

    def __post_init__(self) -> None:
        try:
            packed = struct.pack("<f", self.scale)
        except (OverflowError, struct.error):
            packed = struct.pack("<f", math.nan)
        (scale,), (scale_bits,) = struct.unpack("<f", packed), struct.unpack("<I", packed)
        if not math.isfinite(scale):
            raise ValueError(
                f"DeqScale: scale is {self.scale!r}, but must be a number that is finite in float32"
            )
        if self.offset not in range(-256, 256):
            raise ValueError(f"DeqScale: offset is {self.offset!r}, but must be an integer in [-256, 255]")
        if self.signed not in (False, True):
            raise ValueError(f"DeqScale: signed is {self.signed!r}, but must be True or False")
        offset, signed = int(self.offset), bool(self.signed)
        word = scale_bits | (offset & 0x1FF) << _OFFSET_BIT | signed << _SIGNED_BIT
        for name, value in (("scale", scale), ("offset", offset), ("signed", signed), ("word", word)):
            object.__setattr__(self, name, value)

    @classmethod
    def from_word(cls, word: int) -> DeqScale:
        word = operator.index(word)
        (scale,) = struct.unpack("<f", struct.pack("<I", word & 0xFFFFFFFF))
        offset = ((word >> _OFFSET_BIT & 0x1FF) ^ 0x100) - 0x100
        deq = cls(scale, offset, bool(word >> _SIGNED_BIT & 1))
        if deq.word != word:
            raise ValueError(f"DeqScale: word is {word:#x}, but only bits 0 to 31 and 37 to 46 may be set")
        return deq


def _words(deq: DeqScale | Sequence[DeqScale] | Tensor) -> list[int]:
    if isinstance(deq, DeqScale):
        return [deq.word]
    if isinstance(deq, Tensor):
        if deq.device.type != "cpu" or deq.dtype not in (torch.int64, torch.uint64):
            raise RuntimeError(
                f"qk.cast_deq: deq is {deq.dtype} on {deq.device}, but must be int64 or uint64 on the CPU"
            )
        words = deq.view(torch.int64).flatten().tolist()
    elif isinstance(deq, Sequence) and all(isinstance(entry, DeqScale) for entry in deq):
        words = [entry.word for entry in deq]
    else:
        raise RuntimeError(
            f"qk.cast_deq: deq is {deq!r}, but must be a DeqScale, 16 of them, or a tensor of 16 words"
        )
    if len(words) != _LANES:
        raise RuntimeError(
            f"qk.cast_deq: deq has {len(words)} entries, but must have one for each of the 16 lanes"
        )
    return words


def cast_deq(
    x: Tensor,
    deq: DeqScale | Sequence[DeqScale] | Tensor,
    *,
    half_block: bool | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """int16 to 8 bits: x times the scale (cut to 10 bits of mantissa), rounded to 9 bits, plus the offset.

    Args:
        deq: One DeqScale, or 16 of them, or a CPU tensor of 16 words. Element i, in row-major order, uses
            entry i % 16. The result is int8 if all are signed; otherwise the raw bytes, as uint8.
        half_block: If given, the last dimension doubles, and each 16 results go to the low (False) or high
            (True) half of a 32-byte block. The other half is zero, or is kept if there is an `out`.
    """
    words = _words(deq)
    if out is None or half_block is None or not torch.compiler.is_compiling():
        return call("cast_deq", out, x, words, half_block=half_block)
    # A traced program holds only the allocating op, so the half to keep is put back by hand.
    blocks = call("cast_deq", None, x, words, half_block=half_block)
    expect_out_like("cast_deq", out, blocks)
    written = torch.arange(blocks.shape[-1], device=x.device) // _LANES % 2 == int(half_block)
    return out.copy_(torch.where(written, blocks, out))


def cast_half(x: Tensor, scale: float) -> Tensor:
    """int32 to float16: x times `float16(scale)` in float32, saturating at +-65504."""
    return call("cast_half", None, x, scale)


def add_deq_relu(a: Tensor, b: Tensor, scale: float) -> Tensor:
    """`max(0, cast_half(a + b, scale))` in one pass, with the sum saturated to int32."""
    return call("add_deq_relu", None, a, b, scale)
