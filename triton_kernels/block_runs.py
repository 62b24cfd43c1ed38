"""Finds the scales of a block format and rounds to them in one kernel, for blocks that are runs in memory.

A program takes a few blocks as the rows of its tile, and goes along them twice, the second time in the cache.
"""

from __future__ import annotations

import triton
import triton.language as tl

from qk._ops import results
from qk._ops.backends.kernels import Outputs, as_bytes
from qk._ops.plan import Call

from .blocks import FormatOptions, store_block
from .formula import Formula
from .lanes import INF, INT32_MAX, as_float, bits_of
from .launch import ceil_div, launch, tile_side
from .nest import Nest
from .parameters import Parameter, read_single
from .tile import MASK_BITS, flag_words, load, store, store_row_flags
from .words import pack, unpack

_SHORTEST = tl.constexpr(16)
_LONGEST = 2**14  # so that the blocks in progress fit in the L2 cache
_AREA = 2048  # of a tile
_WIDTHS = (16, 32, 128, 512, 2048)  # few, since each is compiled


@triton.jit
def _find_ends(
    x: tl.tensor,
    first: tl.tensor,
    exists: tl.tensor,
    length: tl.tensor,
    OPTIONS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """What `choose` needs of each row. As integers, magnitudes keep their order, with NaN above them all."""
    ROWS: tl.constexpr = first.shape[0]
    low, high = tl.full((ROWS, COLUMNS), INF, tl.float32), tl.full((ROWS, COLUMNS), -INF, tl.float32)
    most = tl.full((ROWS, COLUMNS), 0, tl.int64 if OPTIONS.rule == "signed_max" else tl.int32)
    start = tl.full((), 0, tl.int32)
    while start < length:
        column = tl.multiple_of(start, _SHORTEST) + tl.arange(0, COLUMNS)[None, :]
        valid = exists[:, None] & (column < length)
        values = load(x, first + column, valid)
        if OPTIONS.spans:
            ordered = tl.where(values < INF, values, INF)
            low = tl.minimum(low, tl.where(valid, ordered, INF))
            high = tl.maximum(high, tl.where(valid, ordered, -INF))
        else:
            key = bits_of(values) & INT32_MAX
            if OPTIONS.rule == "signed_max":  # below the magnitude come how early it is, and its sign
                key = key.to(tl.int64) << 32 | (length - column) << 1 | (bits_of(values) < 0).to(tl.int32)
            most = tl.maximum(most, tl.where(valid, key, 0))
        start += COLUMNS

    if OPTIONS.spans:
        return tl.min(low, 1), tl.max(high, 1)
    else:
        peak = tl.max(most, 1)
        if OPTIONS.rule == "signed_max":
            peak = (peak >> 32 | peak << 31 & 1 << 31).to(tl.int32)
        return as_float(peak), as_float(peak)


@triton.jit
def fused_runs(
    x: tl.tensor,
    result: tl.tensor,
    mask: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    singles: tl.tuple,
    blocks: tl.tensor,
    units: tl.tensor,
    PREPARE: tl.constexpr,
    APPLY: tl.constexpr,
    OPTIONS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A block has `units` of 16 elements, which proves to Triton that its accesses are aligned."""
    corner = tl.program_id(0).to(tl.int64) * ROWS
    block = corner + tl.arange(0, ROWS)
    exists, length = block < unpack(blocks), unpack(units).to(tl.int32) * _SHORTEST
    first = block[:, None] * unpack(units) * _SHORTEST

    low, high = _find_ends(x, first, exists, length, OPTIONS, COLUMNS)
    chosen = PREPARE((low, high, read_single(singles[0]), read_single(singles[1])), OPTIONS)
    if scale is not None:
        store_block(scale, offset, block, exists, chosen, OPTIONS)
    fields = [tl.expand_dims(field, 1) if len(field.shape) > 0 else field for field in chosen]

    start = tl.full((), 0, tl.int32)
    while start < length:
        column = tl.multiple_of(start, _SHORTEST) + tl.arange(0, COLUMNS)[None, :]
        valid = exists[:, None] & (column < length)
        y, inside = APPLY((load(x, first + column, valid),), fields, OPTIONS)
        store(result, first + column, valid, y)
        if mask is not None and COLUMNS == _SHORTEST:  # two blocks share a word
            word = corner // 2 + tl.arange(0, ROWS * COLUMNS // MASK_BITS)
            tl.store(mask + word, flag_words(inside), 2 * word < unpack(blocks))
        elif mask is not None:
            store_row_flags(mask, inside, first + start, exists, length - start)
        start += COLUMNS


def run_length(call: Call, nest: Nest) -> int:
    """Of blocks that follow one another, and are whole words of the mask or halves of one. Otherwise 0."""
    run, size, word = nest[0].extent, call.job.size, results.MASK_BITS
    in_order = [loop.strides[0] for loop in nest] in ([0], [0, 1])
    whole = run % word == 0 or (run == _SHORTEST.value and size % word == 0)
    return run if in_order and whole and run <= _LONGEST else 0


def round_runs(
    call: Call,
    outputs: Outputs,
    run: int,
    formula: Formula,
    options: FormatOptions,
    singles: tuple[Parameter, ...],
) -> None:
    (x,), blocks = call.inputs, call.job.size // run
    columns = max(width for width in _WIDTHS if width <= run)
    rows = tile_side(_AREA // columns, blocks, columns)
    result, scale = (each if each is None else as_bytes(each) for each in (outputs.result, outputs.scale))
    arguments = (
        x,
        result,
        outputs.mask,
        scale,
        outputs.offset,
        singles,
        pack(blocks),
        pack(run // _SHORTEST.value),
    )
    launch(fused_runs, ceil_div(blocks, rows), x.device, *arguments, *formula, options, rows, columns)
