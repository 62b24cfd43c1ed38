"""Observes and fake-quantizes rows (channels of a weight, tokens, blocks) in one kernel.

A program holds a few whole rows in registers, or reads the halves of a long one again from the cache. Rows
are whole words of the mask, which also proves to Triton that their accesses are aligned.
"""

from __future__ import annotations

import triton
import triton.language as tl

from qk._ops import results
from qk._ops.backends.kernels import Outputs
from qk._ops.plan import Call

from .formula import Options
from .lanes import INF
from .launch import WARP_AREA, ceil_div, launch, tile_side, warps_for
from .nest import Nest
from .observer import Observer, ends_of, observer_of, step
from .parameters import read_single
from .quant import bounds_and_gate, prepare_fake_quant
from .tile import MASK_BITS, load, store, store_row_flags
from .training import form_of_fake_quant
from .words import pack, unpack

_WIDEST = 2**13  # tile, which a program's registers hold


@triton.jit
def fused_rows(
    x: tl.tensor,
    result: tl.tensor,
    mask: tl.tensor,
    codes: tl.tensor,
    has_code: tl.tensor,
    observer: Observer,
    singles: tl.tuple,
    rows: tl.tensor,
    row_words: tl.tensor,
    APPLY: tl.constexpr,
    OPTIONS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TURNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    exists, words = row < unpack(rows), unpack(row_words).to(tl.int32)
    length, column = words * MASK_BITS, tl.arange(0, COLUMNS)[None, :]
    first = row[:, None] * words * MASK_BITS

    low, high = tl.full((ROWS,), INF, tl.float32), tl.full((ROWS,), -INF, tl.float32)
    for turn in tl.static_range(TURNS):
        valid = exists[:, None] & (turn * COLUMNS + column < length)
        held = load(x, first + turn * COLUMNS + column, valid)
        ends = ends_of(held, valid)
        low, high = tl.minimum(low, tl.min(ends[0], 1)), tl.maximum(high, tl.max(ends[1], 1))
    scale, zero_point = step(observer, row, exists, low, high, OPTIONS)

    if result is not None:
        values, others = (scale[:, None], zero_point[:, None]), [read_single(each) for each in singles]
        for i in tl.static_range(len(others)):
            values += (others[i],)  # type: ignore[assignment]
        if observer.gain is not None:
            values += (tl.load(observer.gain + row, exists)[:, None],)  # type: ignore[assignment]
        fields = prepare_fake_quant(values, OPTIONS)
        for start in range(0, TURNS * COLUMNS, COLUMNS):
            index, within = first + start + column, exists[:, None] & (start + column < length)
            y = APPLY((held if TURNS == 1 else load(x, index, within),), fields, OPTIONS)
            store(result, index, within, y[0])
            if mask is not None:
                store_row_flags(mask, y[1], first + start, exists, length - start)
            if codes is not None:
                store(codes, index, within, y[2])
                store_row_flags(has_code, y[3], first + start, exists, length - start)


def has_rows(nest: Nest) -> bool:
    if len(nest) != 2:
        return False
    row, down = nest
    in_order = (row.strides[0], down.strides[0], down.blocks[0]) == (0, 1, 1)
    return in_order and row.extent % results.MASK_BITS == 0 and row.extent <= 2 * _WIDEST


def observe_rows(call: Call, nest: Nest, outputs: Outputs, options: Options) -> None:
    (x,), (length, rows) = call.inputs, (loop.extent for loop in nest)
    columns = min(triton.next_power_of_2(length), _WIDEST)
    tile_rows = tile_side(ceil_div(WARP_AREA, columns), rows, columns)
    written = outputs.result, outputs.mask, outputs.codes, outputs.has_code
    arguments = x, *written, observer_of(call), bounds_and_gate(call)
    sizes = pack(rows), pack(length // results.MASK_BITS)
    constants = (
        form_of_fake_quant(call, outputs).apply,
        options,
        tile_rows,
        columns,
        ceil_div(length, columns),
    )
    launch(
        fused_rows,
        ceil_div(rows, tile_rows),
        x.device,
        *arguments,
        *sizes,
        *constants,
        warps=warps_for(columns),
    )
