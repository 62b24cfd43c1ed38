"""Finds the scales of a block format and rounds to them in one kernel.

The tensor is a stack of *lines*, along which blocks lie side by side. A *panel* is the lines that hold one
such row of blocks, and a program takes a few of those blocks. Its tile has three dimensions: rows, blocks,
and the columns of a block. It holds them in registers, or reads tall blocks again from the cache.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from qk._ops import results
from qk._ops.backends.kernels import Outputs, as_bytes
from qk._ops.plan import Call

from .blocks import FormatOptions, store_block
from .formula import Formula
from .lanes import INF, INT32_MAX, as_float, bits_of
from .launch import WARP_AREA, ceil_div, launch, tile_side, warps_for
from .nest import Nest
from .parameters import Parameter, read_single
from .partition import IndexSpace, index_space, locate
from .tile import MASK_BITS, flag_words, load, store
from .words import Divisor, pack, pack_divisor, quotient, unpack

_LARGEST = 2**14  # of a tile, so that it fits in a program's registers
_ENOUGH_PROGRAMS = 128  # to keep a GPU busy with tall blocks
_FLAGS = 4096  # that one program packs


class Rectangles(NamedTuple):
    """A line has `across` blocks of that `width`. The other loops are pairs: extent, and pitch in lines."""

    width: int
    across: int
    rows: tuple[tuple[int, int], ...]
    panels: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, nest: Nest) -> Rectangles:
        loops = list(nest)
        width, across = (
            loops.pop(0).extent if loops and (loops[0].strides[0] == 0) == within else 1
            for within in (True, False)
        )
        rows, panels = (
            tuple((o.extent, o.pitch // (width * across)) for o in loops if (o.strides[0] == 0) == within)
            for within in (True, False)
        )
        return cls(width, across, rows, panels)

    @property
    def height(self) -> int:
        return math.prod(extent for extent, _ in self.rows)

    @property
    def is_narrow(self) -> bool:
        """Whether a panel is too little for one program, which then takes blocks from several."""
        return self.height > 1 and self.across * self.width < results.MASK_BITS

    @property
    def abreast(self) -> int:
        """The fewest blocks side by side that are whole words of the mask wide, or 0 if none are."""
        count = ceil_div(results.MASK_BITS, self.width)
        return count if count * self.width % results.MASK_BITS == 0 and self.across % count == 0 else 0


class _Blocks(NamedTuple):
    """A program's blocks."""

    origin: tl.tensor
    exists: tl.tensor
    rows: IndexSpace
    height: tl.tensor
    width: tl.tensor
    pitch: tl.tensor  # of a line


@triton.jit
def _place(blocks: _Blocks, row: tl.tensor, column: tl.tensor) -> tl.tuple:
    """The elements' indices, and which of them exist."""
    row, column = row[:, None, None], column[None, None, :]
    index = locate(row.to(tl.int64), blocks.rows) * blocks.pitch + (blocks.origin[None, :, None] + column)
    return index, (row < blocks.height) & blocks.exists[None, :, None] & (column < blocks.width)


@triton.jit
def _load_rows(
    x: tl.tensor, blocks: _Blocks, row: tl.tensor, column: tl.tensor, OPTIONS: tl.constexpr
) -> tl.tuple:
    """The elements, and each as a range of its own. As integers, magnitudes keep their order, NaN on top."""
    index, valid = _place(blocks, row, column)
    values = load(x, index, valid)
    if OPTIONS.spans:
        ordered = tl.where(values < INF, values, INF)
        return values, tl.where(valid, ordered, INF), tl.where(valid, ordered, -INF)
    else:
        key = bits_of(values) & INT32_MAX
        if OPTIONS.rule == "signed_max":  # below the magnitude come how early it is, and its sign
            early = blocks.height + blocks.width - row[:, None, None] - column[None, None, :]
            key = key.to(tl.int64) << 32 | early << 1 | (bits_of(values) < 0).to(tl.int32)
        return values, tl.where(valid, key, 0), tl.where(valid, key, 0)


@triton.jit
def _ends(low: tl.tensor, high: tl.tensor, OPTIONS: tl.constexpr) -> tl.tuple:
    """What `choose` needs of each block."""
    if OPTIONS.spans:
        return tl.min(tl.min(low, 0), 1), tl.max(tl.max(high, 0), 1)
    else:
        peak = tl.max(tl.max(high, 0), 1)
        if OPTIONS.rule == "signed_max":
            peak = (peak >> 32).to(tl.int32) | peak.to(tl.int32) << 31
        return as_float(peak), as_float(peak)


@triton.jit
def _words_of(flags: tl.tensor, ABREAST: tl.constexpr) -> tl.tensor:
    """Narrow blocks are joined one dimension at a time. Triton 3.6 miscompiles a sum over two merged ones."""
    ROWS: tl.constexpr = flags.shape[0]
    BLOCKS: tl.constexpr = flags.shape[1]
    COLUMNS: tl.constexpr = flags.shape[2]
    if ABREAST == 1:
        return tl.reshape(flag_words(flags), (ROWS, BLOCKS, COLUMNS // MASK_BITS))
    else:
        first = tl.arange(0, BLOCKS)[None, :, None] % ABREAST * COLUMNS
        bits = tl.sum(flags.to(tl.int32) << first + tl.arange(0, COLUMNS)[None, None, :], 2)
        return tl.sum(tl.reshape(bits, (ROWS, BLOCKS // ABREAST, ABREAST)), 2, keep_dims=True)


@triton.jit
def _store_rows(
    result: tl.tensor,
    mask: tl.tensor,
    rounded: tl.tuple,
    blocks: _Blocks,
    strips: _Blocks,
    row: tl.tensor,
    ABREAST: tl.constexpr,
) -> None:
    y, inside = rounded
    index, valid = _place(blocks, row, tl.arange(0, y.shape[2]))
    store(result, index, valid, y)
    if mask is not None and ABREAST == 0:
        store(mask, index, valid, inside)
    elif mask is not None:
        words = _words_of(inside, ABREAST)
        start, exists = _place(strips, row, tl.arange(0, words.shape[2]) * MASK_BITS)
        tl.store(mask + start // MASK_BITS, words, exists)


@triton.jit
def fused_blocks(
    x: tl.tensor,
    result: tl.tensor,
    mask: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    singles: tl.tuple,
    sides: tl.tuple,
    rows: IndexSpace,
    panels: IndexSpace,
    programs: Divisor,
    PREPARE: tl.constexpr,
    APPLY: tl.constexpr,
    OPTIONS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ABREAST: tl.constexpr,
    HELD: tl.constexpr,
    NARROW: tl.constexpr,
) -> None:
    """A panel has `programs`. If they are NARROW, `panels` has the origin of each block instead.

    If ABREAST is 0, `mask` has a byte for each element.
    """
    width, across = unpack(sides[0]).to(tl.int32), unpack(sides[1])
    if ABREAST > 1:  # these change nothing, but prove that accesses are aligned
        width, across = tl.full((), COLUMNS, tl.int32), across // ABREAST * ABREAST
    elif ABREAST == 1:
        width = width // MASK_BITS * MASK_BITS
    elif COLUMNS == 1:
        width = tl.full((), 1, tl.int32)
    program = tl.program_id(0).to(tl.int64)
    if ROWS == 1:  # then the whole tensor is one line
        height, above = tl.full((), 1, tl.int32), tl.full((), 0, tl.int64)
    else:
        height, above = unpack(rows.size).to(tl.int32), quotient(program, programs)
    first, pitch = (program - above * unpack(programs.number)) * BLOCKS, across * width
    row, block, column = tl.arange(0, ROWS), first + tl.arange(0, BLOCKS), tl.arange(0, COLUMNS)
    if NARROW:
        blocks = _Blocks(locate(block, panels), block < unpack(panels.size), rows, height, width, pitch)
        strips = blocks
    else:
        EACH: tl.constexpr = max(ABREAST, 1)
        corner, strip = locate(above, panels) * pitch, first + tl.arange(0, BLOCKS // EACH) * EACH
        blocks = _Blocks(corner + block * width, block < across, rows, height, width, pitch)
        strips = _Blocks(corner + strip * width, strip < across, rows, height, width, pitch)

    held, low, high = _load_rows(x, blocks, row, column, OPTIONS)
    if not HELD:
        top = tl.full((), ROWS, tl.int32)
        while top < height:
            more = _load_rows(x, blocks, top + row, column, OPTIONS)
            low, high, top = tl.minimum(low, more[1]), tl.maximum(high, more[2]), top + ROWS
    low, high = _ends(low, high, OPTIONS)
    chosen = PREPARE((low, high, read_single(singles[0]), read_single(singles[1])), OPTIONS)
    if scale is not None:
        store_block(scale, offset, above * across + block, blocks.exists, chosen, OPTIONS)
    fields = [field[None, :, None] if len(field.shape) > 0 else field for field in chosen]

    if HELD:
        _store_rows(result, mask, APPLY((held,), fields, OPTIONS), blocks, strips, row, ABREAST)
    else:
        top = tl.full((), 0, tl.int32)
        while top < height:
            again = _load_rows(x, blocks, top + row, column, OPTIONS)[:1]
            _store_rows(result, mask, APPLY(again, fields, OPTIONS), blocks, strips, top + row, ABREAST)
            top += ROWS


@triton.jit
def pack_flags(flags: tl.tensor, mask: tl.tensor, words: tl.tensor, FLAGS: tl.constexpr) -> None:
    program, end = tl.program_id(0).to(tl.int64), unpack(words)
    index = program * FLAGS + tl.arange(0, FLAGS)
    word = program * (FLAGS // MASK_BITS) + tl.arange(0, FLAGS // MASK_BITS)
    tl.store(mask + word, flag_words(tl.load(flags + index, index < end * MASK_BITS)), word < end)


class Tiling(NamedTuple):
    rows: int
    blocks: int
    columns: int
    warps: int


def tiling_of(blocks: Rectangles, size: int) -> Tiling | None:
    """None if the blocks are too large for one program."""
    rows, columns = triton.next_power_of_2(blocks.height), triton.next_power_of_2(blocks.width)
    least = ceil_div(results.MASK_BITS, columns)
    if rows * least * columns > _LARGEST:
        rows = _LARGEST // (least * columns)
        if rows < 2 or size // (blocks.height * least * blocks.width) < _ENOUGH_PROGRAMS:
            return None
    abreast = max(WARP_AREA // (rows * columns), least)
    if rows > 1 and not blocks.is_narrow:  # a single line grows with the batch, and must not compile again
        abreast = min(abreast, triton.next_power_of_2(blocks.across))
    warps = warps_for(rows * abreast * columns)
    return Tiling(rows, tile_side(abreast, blocks.across, rows * columns), columns, warps)


def round_rectangles(
    call: Call,
    outputs: Outputs,
    blocks: Rectangles,
    tiling: Tiling,
    formula: Formula,
    options: FormatOptions,
    singles: tuple[Parameter, ...],
) -> None:
    (x,), size, mask, flags = call.inputs, call.job.size, outputs.mask, outputs.mask
    if mask is not None and not blocks.abreast:  # programs would share words
        flags = x.new_empty(mask.numel() * results.MASK_BITS, dtype=torch.uint8)
        flags[size:].zero_()
    result, scale = (each if each is None else as_bytes(each) for each in (outputs.result, outputs.scale))
    arrays = x, result, flags, scale, outputs.offset, singles

    panels, pitch = blocks.panels, blocks.across * blocks.width
    across, count = blocks.across, math.prod(extent for extent, _ in panels)
    if blocks.is_narrow:
        panels = (across, blocks.width), *((extent, lines * pitch) for extent, lines in panels)
        across, count = across * count, 1
    programs, spaces = ceil_div(across, tiling.blocks), (index_space(blocks.rows, 1), index_space(panels, 1))
    geometry = (pack(blocks.width), pack(blocks.across)), *spaces, pack_divisor(programs)
    shape = *tiling[:3], blocks.abreast, tiling.rows >= blocks.height, blocks.is_narrow
    launch(
        fused_blocks,
        count * programs,
        x.device,
        *arrays,
        *geometry,
        *formula,
        options,
        *shape,
        warps=tiling.warps,
    )
    if mask is not None and flags is not mask:
        each = tile_side(_FLAGS, size)
        launch(pack_flags, ceil_div(size, each), x.device, flags, mask, pack(mask.numel()), each)
