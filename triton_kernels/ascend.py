"""Ascend's DEQSCALE casts, modelled on the vendor's documentation and source."""

from __future__ import annotations

import triton
import triton.language as tl

from qk._ops.backends.kernels import Outputs
from qk._ops.plan import Call

from .arithmetic import ascend_level, ascend_ratio
from .formula import Formula
from .lanes import clamp, saturate_int32
from .launch import ceil_div, launch
from .tile import Tile, flat_tile, is_whole, load, place_all, store
from .words import pack, unpack

_LANES = tl.constexpr(16)  # the vendor's VdeqInfo has this many words
_ROWS = tl.constexpr(256)


@triton.jit
def _prepare_half(values: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    return (values[0].to(tl.float32),)


@triton.jit
def _cast_half(inputs: tl.tuple, fields: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    """The store does the last rounding."""
    return clamp(inputs[0].to(tl.float32) * fields[0], -65504.0, 65504.0), True


@triton.jit
def _add_deq_relu(inputs: tl.tuple, fields: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    y = _cast_half((saturate_int32(inputs[0].to(tl.int64) + inputs[1]),), fields, OPTIONS)[0]
    return tl.where(y > 0, y, 0.0), True


CAST_HALF = Formula(_prepare_half, _cast_half)
ADD_DEQ_RELU = Formula(_prepare_half, _add_deq_relu)


@triton.jit
def _cast_deq_tile(
    x: tl.tensor,
    result: tl.tensor,
    tile: Tile,
    word: tl.tensor,
    HALF: tl.constexpr,
    KEEP: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    # Bits 31..0 are the scale, 45..37 the signed offset, and 46 the sign mode.
    ratio = ascend_ratio(word.to(tl.int32).to(tl.float32, bitcast=True))
    offset, lowest = (word << 18 >> 55).to(tl.int32), (word >> 46).to(tl.int32) * -128
    index, valid = place_all(tile, _ROWS, _LANES, WHOLE)
    y = clamp(ascend_level(load(x, index, valid), ratio, "half_even") + offset, lowest, lowest + 255)
    if HALF is None:
        store(result, index, valid, y)
    else:
        blocks = Tile(2 * tile.start, 2 * tile.pitch, tile.width, 2 * tile.end)
        index, valid = place_all(blocks, _ROWS, _LANES, WHOLE)
        store(result + HALF * _LANES, index, valid, y)
        if not KEEP:
            store(result + (1 - HALF) * _LANES, index, valid, tl.zeros_like(y))


@triton.jit
def cast_deq(
    x: tl.tensor, result: tl.tensor, size: tl.tensor, words: tl.tuple, HALF: tl.constexpr, KEEP: tl.constexpr
) -> None:
    """Element i uses words[i % 16]. With HALF, each 16 results go to that half of a 32-byte block."""
    lane = tl.arange(0, _LANES)[None, :]
    word = tl.full(lane.shape, 0, tl.int64)
    for i in tl.static_range(_LANES):
        word = tl.where(lane == i, words[i], word)
    tile = flat_tile(unpack(size), _ROWS, _LANES)
    if is_whole(tile, _ROWS, _LANES):
        _cast_deq_tile(x, result, tile, unpack(word), HALF, KEEP, True)
    else:
        _cast_deq_tile(x, result, tile, unpack(word), HALF, KEEP, False)


def run_cast_deq(call: Call, outputs: Outputs) -> None:
    x, deq, half_block = (call.arguments[name] for name in ("x", "deq", "half_block"))
    words = tuple(map(pack, deq)) * (_LANES.value // len(deq))
    half = None if half_block is None else int(half_block)
    keep = half is not None and outputs.keep_other_half
    programs = ceil_div(call.job.size, _ROWS.value * _LANES.value)
    launch(cast_deq, programs, x.device, x, outputs.result, pack(call.job.size), words, half, keep)
