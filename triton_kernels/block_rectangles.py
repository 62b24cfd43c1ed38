"""Finds the scales of a block format and rounds to them in one kernel, for blocks that are rectangles.

A program takes a few blocks that lie side by side, and goes over them twice, the second time in the cache.
Its tile has three dimensions: rows, blocks, and the columns of a block.
"""

from __future__ import annotations

from typing import NamedTuple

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
from .tile import MASK_BITS, flag_words, load, store
from .words import Divisor, pack, pack_divisor, quotient, unpack

_LARGEST = 2**14  # of a strip, so that the blocks in progress fit in the L2 cache
_AREA = 2048  # of a tile
_WIDTHS = (1, 16, 32, 128, 512, 2048)  # few, since each is compiled


class Rectangles(NamedTuple):
    """As in csrc/core/block_job.h. A strip is the fewest blocks side by side that are whole words wide."""

    height: int
    width: int
    across: int

    @property
    def abreast(self) -> int:
        return ceil_div(results.MASK_BITS, self.width)


class _Panel(NamedTuple):
    """The blocks that lie side by side with this program's."""

    origin: tl.tensor
    height: tl.tensor
    width: tl.tensor
    across: tl.tensor


@triton.jit
def _place(panel: _Panel, row: tl.tensor, block: tl.tensor, column: tl.tensor) -> tl.tuple:
    """The elements' indices, and which of them exist."""
    row, block, column = row[:, None, None], block[None, :, None], column[None, None, :]
    index = (panel.origin + row * (panel.across * panel.width)) + (block * panel.width + column)
    return index, (row < panel.height) & (block < panel.across) & (column < panel.width)


@triton.jit
def _find_ends(
    x: tl.tensor,
    panel: _Panel,
    block: tl.tensor,
    OPTIONS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """What `choose` needs of each block. As integers, magnitudes keep their order, with NaN on top."""
    SHAPE: tl.constexpr = (ROWS, block.shape[0], COLUMNS)
    low, high = tl.full(SHAPE, INF, tl.float32), tl.full(SHAPE, -INF, tl.float32)
    most = tl.full(SHAPE, 0, tl.int64 if OPTIONS.rule == "signed_max" else tl.int32)
    top = tl.full((), 0, tl.int32)
    while top < panel.height:
        left = tl.full((), 0, tl.int32)
        while left < panel.width:
            row, column = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
            index, valid = _place(panel, row, block, column)
            values = load(x, index, valid)
            if OPTIONS.spans:
                ordered = tl.where(values < INF, values, INF)
                low = tl.minimum(low, tl.where(valid, ordered, INF))
                high = tl.maximum(high, tl.where(valid, ordered, -INF))
            else:
                key = bits_of(values) & INT32_MAX
                if OPTIONS.rule == "signed_max":  # below the magnitude come how early it is, and its sign
                    early = panel.height + panel.width - row[:, None, None] - column[None, None, :]
                    key = key.to(tl.int64) << 32 | early << 1 | (bits_of(values) < 0).to(tl.int32)
                most = tl.maximum(most, tl.where(valid, key, 0))
            left += max(COLUMNS, MASK_BITS)
        top += ROWS

    if OPTIONS.spans:
        return tl.min(tl.min(low, 0), 1), tl.max(tl.max(high, 0), 1)
    else:
        peak = tl.max(tl.max(most, 0), 1)
        if OPTIONS.rule == "signed_max":
            peak = (peak >> 32 | peak << 31 & 1 << 31).to(tl.int32)
        return as_float(peak), as_float(peak)


@triton.jit
def fused_blocks(
    x: tl.tensor,
    result: tl.tensor,
    mask: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    singles: tl.tuple,
    height: tl.tensor,
    words: tl.tensor,
    strips: tl.tensor,
    programs: Divisor,
    PREPARE: tl.constexpr,
    APPLY: tl.constexpr,
    OPTIONS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A panel has `strips` and `programs`. A width in `words` proves that accesses are aligned."""
    ABREAST: tl.constexpr = (MASK_BITS + COLUMNS - 1) // COLUMNS
    width = tl.full((), COLUMNS, tl.int32) if ABREAST > 1 else unpack(words).to(tl.int32) * MASK_BITS
    program, across = tl.program_id(0).to(tl.int64), unpack(strips) * ABREAST
    if ROWS == 1:  # then the whole tensor is one row
        rows, above = tl.full((), 1, tl.int32), tl.full((), 0, tl.int64)
    else:
        rows, above = unpack(height).to(tl.int32), quotient(program, programs)
    panel = _Panel(above * rows * across * width, rows, width, across)
    first = (program - above * unpack(programs.number)) * BLOCKS
    block = first + tl.arange(0, BLOCKS)

    low, high = _find_ends(x, panel, block, OPTIONS, ROWS, COLUMNS)
    chosen = PREPARE((low, high, read_single(singles[0]), read_single(singles[1])), OPTIONS)
    if scale is not None:
        store_block(scale, offset, above * across + block, block < across, chosen, OPTIONS)
    fields = [field[None, :, None] if len(field.shape) > 0 else field for field in chosen]

    top = tl.full((), 0, tl.int32)
    while top < rows:
        row, left = top + tl.arange(0, ROWS), tl.full((), 0, tl.int32)
        while left < width:
            index, valid = _place(panel, row, block, left + tl.arange(0, COLUMNS))
            y, inside = APPLY((load(x, index, valid),), fields, OPTIONS)
            store(result, index, valid, y)
            if mask is not None:
                strip, word = tl.arange(0, BLOCKS // ABREAST), tl.arange(0, COLUMNS * ABREAST // MASK_BITS)
                start, exists = _place(panel, row, first + strip * ABREAST, left + word * MASK_BITS)
                tl.store(mask + start // MASK_BITS, tl.reshape(flag_words(inside), start.shape), exists)
            left += max(COLUMNS, MASK_BITS)
        top += ROWS


def rectangles_of(nest: Nest) -> Rectangles | None:
    """The blocks, if they are whole words of the mask wide, or half of one, or one element."""
    loops, word = list(nest), results.MASK_BITS

    def take(within: bool) -> int:
        return loops.pop(0).extent if loops and (loops[0].strides[0] == 0) == within else 1

    width, across, height, _ = map(take, (True, False, True, False))
    blocks = Rectangles(height, width, across)
    in_words = (width % word == 0 or width in (1, word // 2)) and across % blocks.abreast == 0
    return blocks if in_words and not loops and height * width * blocks.abreast <= _LARGEST else None


def round_rectangles(
    call: Call,
    outputs: Outputs,
    blocks: Rectangles,
    formula: Formula,
    options: FormatOptions,
    singles: tuple[Parameter, ...],
) -> None:
    (x,), (height, width, across) = call.inputs, blocks
    # Each thread that shares a block chooses its scale again, so a tile is flat unless it must be narrow.
    rows = 1 if height == 1 else 2 if height <= 64 else 16
    columns = max(each for each in _WIDTHS if each <= min(width, _AREA // rows))
    abreast = tile_side(_AREA // rows // columns, across, rows * columns)
    panels, programs = call.job.size // (height * width * across), ceil_div(across, abreast)
    result, scale = (each if each is None else as_bytes(each) for each in (outputs.result, outputs.scale))
    arrays = x, result, outputs.mask, scale, outputs.offset, singles
    sizes = map(pack, (height, ceil_div(width, results.MASK_BITS), across // blocks.abreast))
    arguments = *arrays, *sizes, pack_divisor(programs), *formula, options, rows, abreast, columns
    launch(fused_blocks, panels * programs, x.device, *arguments)
