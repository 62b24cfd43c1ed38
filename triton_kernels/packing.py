"""pack and unpack. A row of the tile is a group of eight codes, which fill BITS whole bytes."""

from __future__ import annotations

import triton
import triton.language as tl

from qk._ops.backends.kernels import Outputs, as_bytes
from qk._ops.plan import Call

from .launch import ceil_div, launch, tile_side
from .words import Divisor, pack, pack_divisor, quotient, remainder, unpack

_CODES = tl.constexpr(8)
_GROUPS = 256


@triton.jit
def move_groups(
    codes: tl.tensor,
    packed: tl.tensor,
    groups: tl.tensor,
    in_row: Divisor,
    row_codes: tl.tensor,
    PACKS: tl.constexpr,
    BITS: tl.constexpr,
    HALVES: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    group = (tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS))[:, None]
    row, place, i = quotient(group, in_row), remainder(group, in_row), tl.arange(0, _CODES)[None, :]
    length = unpack(row_codes)
    row_bytes, exists = (length * BITS + 7) >> 3, group < unpack(groups)
    code, byte = place * _CODES + i, place * BITS + i
    if HALVES:  # the stream of a block whose two halves take turns
        code = (code & -32) + (code & 1) * 16 + (code >> 1 & 15)
    codes, has_code = codes + row * length + code, exists & (code < length)
    packed, has_byte = packed + row * row_bytes + byte, exists & (i < BITS) & (byte < row_bytes)

    LOW: tl.constexpr = (1 << BITS) - 1
    if PACKS:
        word = tl.sum((tl.load(codes, has_code, 0).to(tl.int64) & LOW) << (i * BITS), 1)[:, None]
        tl.store(packed, (word >> (i * 8)).to(tl.uint8), has_byte)
    else:
        word = tl.sum(tl.load(packed, has_byte, 0).to(tl.int64) << (i * 8), 1)[:, None]
        values = word >> (i * BITS) & LOW
        if codes.dtype.element_ty == tl.int8:
            values -= values >> (BITS - 1) << BITS
        tl.store(codes, values.to(codes.dtype.element_ty), has_code)


def run_packing(call: Call, outputs: Outputs) -> None:
    packs, a = call.job.kernel == "pack", call.arguments
    assert outputs.result is not None
    codes, packed = (as_bytes(call.inputs[0]), outputs.result) if packs else (outputs.result, call.inputs[0])
    length = codes.shape[-1]
    in_row = ceil_div(length, _CODES.value)
    groups = call.job.size // length * in_row
    each, options = (
        tile_side(_GROUPS, groups, _CODES.value),
        (packs, a["bits"], a["order"].lower() == "halves"),
    )
    sizes = pack(groups), pack_divisor(in_row), pack(length)
    launch(move_groups, ceil_div(groups, each), codes.device, codes, packed, *sizes, *options, each)
