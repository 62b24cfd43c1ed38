"""fake_quant's gradient for x alone, from the saved mask."""

from __future__ import annotations

import triton
import triton.language as tl

from qk._ops.backends.kernels import Outputs
from qk._ops.plan import Call

from .launch import ceil_div, launch, tile_side
from .tile import MASK_BITS, Tile, flat_tile, is_whole, place, place_all
from .words import pack, unpack

_ROWS = 128  # of one mask word each


@triton.jit
def _pass_tile(
    grad: tl.tensor, mask: tl.tensor, result: tl.tensor, tile: Tile, ROWS: tl.constexpr, WHOLE: tl.constexpr
) -> None:
    first, has_word = place(tile, tl.arange(0, ROWS)[:, None], 0, WHOLE)
    inside = tl.load(mask + first // MASK_BITS, has_word) >> tl.arange(0, MASK_BITS)[None, :] & 1
    index, valid = place_all(tile, ROWS, MASK_BITS, WHOLE)
    incoming = tl.load(grad + index, valid)
    # Only bits are moved, so they go as integers.
    bits = incoming.to(tl.core.get_int_dtype(incoming.dtype.primitive_bitwidth, True), bitcast=True)
    tl.store(result + index, tl.where(inside != 0, bits, 0).to(incoming.dtype, bitcast=True), valid)


@triton.jit
def straight_through(
    grad: tl.tensor, mask: tl.tensor, result: tl.tensor, size: tl.tensor, ROWS: tl.constexpr
) -> None:
    tile = flat_tile(unpack(size), ROWS, MASK_BITS)
    if is_whole(tile, ROWS, MASK_BITS):
        _pass_tile(grad, mask, result, tile, ROWS, True)
    else:
        _pass_tile(grad, mask, result, tile, ROWS, False)


def run_straight_through(call: Call, outputs: Outputs) -> None:
    grad, mask, size = call.arguments["grad"], call.arguments["mask"], call.job.size
    rows = tile_side(_ROWS, len(mask), MASK_BITS.value)
    launch(
        straight_through, ceil_div(len(mask), rows), grad.device, grad, mask, outputs.result, pack(size), rows
    )
