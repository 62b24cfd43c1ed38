"""The gradients of fake_quant(weight * gain), with one gain for each row.

With d the incoming gradient where the mask lets it pass, the weight gets d * gain, and the gain gets the
row's sum of d * weight. That is added in float64, in the order that csrc/core/training.h sets.
"""

from __future__ import annotations

import triton
import triton.language as tl

from qk._ops.backends.kernels import Outputs
from qk._ops.plan import Call

from .launch import ceil_div, launch, tile_side
from .tile import MASK_BITS
from .words import pack, unpack

_HALVINGS = tl.constexpr(5)
_SUMS = tl.constexpr(2**_HALVINGS.value)
_ROWS = 4  # a warp for each
_HELD = 8  # steps that are loaded before any is used, so that their loads overlap


@triton.jit
def _load_step(
    grad: tl.tensor, mask: tl.tensor, weight: tl.tensor, index: tl.tensor, end: tl.tensor
) -> tl.tuple:
    valid = index < end
    d = tl.load(grad + index, valid, 0.0)
    if mask is not None:
        word = tl.load(mask + index // MASK_BITS, valid, 0)
        d = tl.where(word >> (index % MASK_BITS).to(tl.int32) & 1 != 0, d, 0.0)
    return d, tl.load(weight + index, valid, 0.0)


@triton.jit
def fold_gradients(
    grad: tl.tensor,
    mask: tl.tensor,
    weight: tl.tensor,
    gain: tl.tensor,
    for_weight: tl.tensor,
    for_gain: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    HELD: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    exists, size = row < unpack(count), unpack(length)
    first, end = row * size + tl.arange(0, _SUMS)[None, :], tl.where(exists, (row + 1) * size, 0)
    factor = tl.load(gain + row, exists)

    sums = tl.zeros((ROWS, _SUMS), tl.float64)
    start = tl.zeros((), tl.int64)
    while start < size:
        steps: tl.tuple = ()
        for k in tl.static_range(HELD):
            steps += (_load_step(grad, mask, weight, first + start + k * _SUMS, end),)
        for k in tl.static_range(HELD):
            d, w = steps[k]
            index = first + start + k * _SUMS
            tl.store(for_weight + index, d * factor, index < end)
            sums += d.to(tl.float64) * w.to(tl.float64)
        start += HELD * _SUMS

    for k in tl.static_range(1, _HALVINGS + 1):
        sums = tl.sum(tl.reshape(sums, (ROWS, 2, _SUMS >> k)), 1)
    tl.store(for_gain + row, sums.to(tl.float32), exists)


def run_fold_gradients(call: Call, outputs: Outputs) -> None:
    (grad, weight), a = call.inputs, call.arguments
    count, length = len(grad), call.job.size // len(grad)
    rows = tile_side(_ROWS, count, _SUMS.value)
    arrays = grad, a["mask"], weight, a["gain"], outputs.result, *outputs.sums
    launch(
        fold_gradients, ceil_div(count, rows), grad.device, *arrays, pack(count), pack(length), rows, _HELD
    )
