"""The int16 activations of TFLite Micro and LiteRT, which interpolate in tables.

Each takes its input's steps from 0 as int64, and gives its output's.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from qk.deploy.runtimes.fixed_point import bit_length, half_away, multiplier_of, scaled
from qk.deploy.runtimes.litert_int8 import leaky_relu

if TYPE_CHECKING:
    from qk.deploy import Softmax, Table

__all__ = ["leaky_relu", "sigmoid", "softmax", "tanh"]


def _sigmoid_table(device: torch.device) -> Tensor:
    """65536 * sigmoid(i / 24), each moved by half of the error that its segment would have at the middle."""
    halves = 65536 * (torch.arange(511, dtype=torch.float64, device=device) / 48).sigmoid()
    ends, middles = halves[::2], halves[1::2]
    moved = ends[:-1] + (middles - (ends[:-1] + ends[1:]) / 2) / 2
    return torch.cat([moved.round(), ends.new_tensor([65535])]).long()


def _in_thirds(op: Table, steps: Tensor, powers_of_two: tuple[int, ...]) -> Tensor:
    """In steps of 2^-12 / 3, by a multiplier of 15 bits. A scale near one of the powers is taken for it."""
    scale = float(op.input_grid.scale)
    scale = next((2.0**power for power in powers_of_two if abs(math.log2(scale) - power) < 1e-3), scale)
    multiplier, shift = scale * 4096 * 3, 0
    while multiplier <= 32767 / 2 and shift <= 30:
        multiplier, shift = multiplier * 2, shift + 1
    return (steps * int(multiplier) + (1 << shift >> 1)) >> shift


def _upper_half(x: Tensor, bits: int, top: int) -> Tensor:
    """The table at |x| / 2^bits, with that many more fraction bits."""
    table, index = _sigmoid_table(x.device), (x.abs() >> bits).clamp(max=254)
    between: Tensor = (table[index] << bits) + (x.abs() & (2**bits - 1)) * (table[index + 1] - table[index])
    return between.where(x.abs() >> bits < 255, top << bits)


def sigmoid(op: Table, steps: Tensor) -> Tensor:
    y = _upper_half(x := _in_thirds(op, steps, (-12,)), 9, 65534)
    return (y.where(x >= 0, 2**25 - 1 - y) + 2**9) >> 10


def tanh(op: Table, steps: Tensor) -> Tensor:
    """It is 2 * sigmoid(2x) - 1."""
    y = _upper_half(x := _in_thirds(op, steps, (-12, -11)), 8, 65535) - 2**23
    return (y.where(x >= 0, -1 - y) + 2**7) >> 8


def _look_up(
    function: Callable[[Tensor], Tensor], width: float, zero_point: int, q: Tensor, dtype: torch.dtype
) -> Tensor:
    """In a table of 513 entries, which are moved in the same way, computing in that dtype."""
    ends = torch.tensor([-32768.0, 32767.0], dtype=dtype, device=q.device)
    scales = torch.tensor([width / 65535, 2 / 65535], dtype=torch.float32, device=q.device)
    (low, high), (bottom, top) = (ends - zero_point) * scales[0], ends * scales[1]
    step, gain = (high - low) / 512, 65536 / (top - bottom)
    starts = low + torch.arange(513, device=q.device) * step
    at_start, at_middle, at_end = (function(x) * gain for x in (starts, starts + step / 2, high))
    samples = half_away(at_start)
    errors = half_away((at_start[1:] + samples[:-1]) / 2) - half_away(at_middle[:-1])
    table = (
        torch.cat([samples[:-1] - half_away(errors / 2), half_away(at_end)[None]]).clamp(-32768, 32767).long()
    )
    q = q.clamp(-32768, 32767)
    index = 256 + (q >> 7)
    return table[index] + (((table[index + 1] - table[index]) * (q & 127) + 64) >> 7)


def softmax(op: Softmax, steps: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The steps count down from each row's greatest. The table of exponentials covers [-10, 0]."""
    x = scaled(steps, *multiplier_of(op.input_grid.scale.double() / (10 / 65535)))
    powers = _look_up(lambda x: x.double().exp().to(dtype), 10, 32767, x + 32767, dtype)
    length = bit_length(total := powers.sum(-1, keepdim=True))
    fraction = ((total << (31 - length)) + 2**13 >> 14) - 2**16
    reciprocal = _look_up(lambda x: 1 / (1 + x), 1, -32768, fraction - 2**15, dtype)
    return (powers * reciprocal + (1 << (length - 2))) >> (length - 1)
