"""Observes and fake-quantizes rows (channels of a weight, tokens, blocks) in one kernel.

A program takes a few rows and goes along them twice, the second time in the cache. Rows are whole words of
the mask, which also proves to Triton that their accesses are aligned.
"""

from __future__ import annotations

import triton
import triton.language as tl

from qk._ops import results
from qk._ops.backends.kernels import Outputs
from qk._ops.plan import Call

from .formula import Options
from .lanes import INF
from .launch import ceil_div, launch, tile_side
from .nest import Nest
from .observer import Observer, ends_of, observer_of, step
from .parameters import read_single
from .quant import bounds_and_gate, prepare_fake_quant
from .tile import MASK_BITS, load, store, store_row_flags
from .training import form_of_fake_quant
from .words import pack, unpack

_AREA = 2048  # of a tile
_WIDTHS = (32, 128, 512, 2048)  # few, since each is compiled
_LONGEST = 2**14  # so that the rows in progress fit in the L2 cache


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
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    exists, words = row < unpack(rows), unpack(row_words).to(tl.int32)
    length, columns = words * MASK_BITS, tl.arange(0, COLUMNS)[None, :]
    first = row[:, None] * words * MASK_BITS

    low, high = tl.full((ROWS, COLUMNS), INF, tl.float32), tl.full((ROWS, COLUMNS), -INF, tl.float32)
    start = tl.where(read_single(observer.enabled) != 0, 0, length)
    while start < length:
        column = tl.multiple_of(start, MASK_BITS) + columns
        valid = exists[:, None] & (column < length)
        ends = ends_of(load(x, first + column, valid), valid)
        low, high = tl.minimum(low, ends[0]), tl.maximum(high, ends[1])
        start += COLUMNS
    scale, zero_point = step(observer, row, exists, tl.min(low, 1), tl.max(high, 1), OPTIONS)

    if result is not None:
        values, others = (scale[:, None], zero_point[:, None]), [read_single(each) for each in singles]
        for i in tl.static_range(len(others)):
            values += (others[i],)  # type: ignore[assignment]
        if observer.gain is not None:
            values += (tl.load(observer.gain + row, exists)[:, None],)  # type: ignore[assignment]
        fields = prepare_fake_quant(values, OPTIONS)
        start = tl.full((), 0, tl.int32)
        while start < length:
            column = start + columns
            valid = exists[:, None] & (column < length)
            y = APPLY((load(x, first + column, valid),), fields, OPTIONS)
            store(result, first + column, valid, y[0])
            if mask is not None:
                store_row_flags(mask, y[1], first + start, exists, length - start)
            if codes is not None:
                store(codes, first + column, valid, y[2])
                store_row_flags(has_code, y[3], first + start, exists, length - start)
            start += COLUMNS


def has_rows(nest: Nest) -> bool:
    if len(nest) != 2:
        return False
    row, down = nest
    in_order = (row.strides[0], down.strides[0], down.blocks[0]) == (0, 1, 1)
    return in_order and row.extent % results.MASK_BITS == 0 and row.extent <= _LONGEST


def observe_rows(call: Call, nest: Nest, outputs: Outputs, options: Options) -> None:
    (x,), (length, rows) = call.inputs, (loop.extent for loop in nest)
    columns = max(width for width in _WIDTHS if width <= length)
    tile_rows = tile_side(_AREA // columns, rows, columns)
    written = outputs.result, outputs.mask, outputs.codes, outputs.has_code
    arguments = x, *written, observer_of(call), bounds_and_gate(call)
    sizes = pack(rows), pack(length // results.MASK_BITS)
    constants = form_of_fake_quant(call, outputs).apply, options, tile_rows, columns
    launch(fused_rows, ceil_div(rows, tile_rows), x.device, *arguments, *sizes, *constants)
