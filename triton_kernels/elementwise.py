"""The two kernels that run any formula over any granularity, and the choice between them.

Looking up and preparing parameters costs several times what a formula does, so each kernel does it once for
many elements: `by_runs` for a row of its tile, and `by_columns` for a column.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qk._ops import results
from qk._ops.backends.kernels import Outputs, as_bytes
from qk._ops.plan import Call

from .formula import Formula
from .launch import ceil_div, launch, tile_side
from .nest import Nest, nest_of
from .parameters import Parameter, Parameters, look_up, parameters_of
from .tile import MASK_BITS, Tile, flat_tile, is_whole, load, load_flags, place_all, store, store_flags
from .words import Divisor, pack, pack_divisor, quotient, remainder, unpack

# Rows and columns. Each of the 128 threads takes 16 elements.
_RUN_TILE = (128, 16)  # a row of the narrowest dtype is one 16-byte access
_COLUMN_TILE = (8, 256)
_TILES_PER_BAND = 4


class Streams(NamedTuple):
    inputs: tuple[Tensor, ...]
    flags: Tensor | None  # a mask, as a last input
    result: Tensor | None
    mask: Tensor | None
    codes: Tensor | None
    has_code: Tensor | None


@triton.jit
def _spread(fields: tl.tuple, AXIS: tl.constexpr) -> tl.tuple:
    """Makes the fields broadcast along an axis of the tile.

    They are prepared in one dimension, where each thread has different ones. Given two from the start, Triton
    would move the whole tile through shared memory to meet them, and not the other way round.
    """
    return [tl.expand_dims(field, AXIS) if len(field.shape) > 0 else field for field in fields]


@triton.jit
def _load_tile(
    streams: Streams, tile: Tile, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tuple:
    index, valid = place_all(tile, ROWS, COLUMNS, WHOLE)
    inputs = [load(array, index, valid) for array in streams.inputs]
    if streams.flags is not None:
        inputs += (load_flags(streams.flags, tile, ROWS, COLUMNS, WHOLE),)
    return inputs


@triton.jit
def _store_tile(streams: Streams, tile: Tile, results: tl.tuple, WHOLE: tl.constexpr) -> None:
    y, inside = results[:2]
    index, valid = place_all(tile, y.shape[0], y.shape[1], WHOLE)
    if streams.result is not None:
        store(streams.result, index, valid, y)
    if streams.mask is not None:
        store_flags(streams.mask, tile, inside & valid, WHOLE)
    if streams.codes is not None:
        store(streams.codes, index, valid, results[2])
        store_flags(streams.has_code, tile, results[3] & valid, WHOLE)


@triton.jit
def _runs_tile(
    streams: Streams,
    parameters: Parameters,
    tile: Tile,
    run: Divisor,
    PREPARE: tl.constexpr,
    APPLY: tl.constexpr,
    OPTIONS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    # The loads go first, so that the parameters are prepared while they travel.
    inputs = _load_tile(streams, tile, ROWS, COLUMNS, WHOLE)
    first = tile.start + tl.arange(0, ROWS) * COLUMNS
    fields = _spread(PREPARE(look_up(parameters, first), OPTIONS), 1)
    if run is not None:
        early, late = fields, _spread(PREPARE(look_up(parameters, first + (COLUMNS - 1)), OPTIONS), 1)
        left = tl.minimum(unpack(run.number) - remainder(first, run), COLUMNS).to(tl.int32)
        fields = ()
        for i in tl.static_range(len(early)):
            fields += (tl.where(tl.arange(0, COLUMNS)[None, :] < left[:, None], early[i], late[i]),)
    _store_tile(streams, tile, APPLY(inputs, fields, OPTIONS), WHOLE)


@triton.jit
def by_runs(
    streams: Streams,
    parameters: Parameters,
    size: tl.tensor,
    run: Divisor,
    PREPARE: tl.constexpr,
    APPLY: tl.constexpr,
    OPTIONS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """For parameters that hold for a row or more. `run` is that length, given if a row can span two runs."""
    tile = flat_tile(unpack(size), ROWS, COLUMNS)
    if is_whole(tile, ROWS, COLUMNS):
        _runs_tile(streams, parameters, tile, run, PREPARE, APPLY, OPTIONS, ROWS, COLUMNS, True)
    else:
        # Single elements need an address each. Taken all at once, they would set the kernel's register count.
        PART: tl.constexpr = ROWS // 4
        for row in range(0, ROWS, PART):
            part = Tile(tile.start + row * COLUMNS, tile.pitch, tile.width, tile.end)
            _runs_tile(streams, parameters, part, run, PREPARE, APPLY, OPTIONS, PART, COLUMNS, False)


class Planes(NamedTuple):
    """The array as planes of `span` elements. In each, the parameters repeat every `pitch` mask words."""

    span: int
    pitch: int
    strips: Divisor  # how many programs lie across a plane
    bands: Divisor  # and how many down it


@triton.jit
def by_columns(
    streams: Streams,
    parameters: Parameters,
    planes: Planes,
    PREPARE: tl.constexpr,
    APPLY: tl.constexpr,
    OPTIONS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """For parameters that change within a few elements. A program takes TILES tiles, one below the other."""
    program = tl.program_id(0).to(tl.int64)
    column, stripe = remainder(program, planes.strips) * COLUMNS, quotient(program, planes.strips)
    band, plane = remainder(stripe, planes.bands), quotient(stripe, planes.bands)
    span, pitch = unpack(planes.span), unpack(planes.pitch) * MASK_BITS
    # Where there is a second plane, the span is whole words. Saying so proves the alignment.
    corner = plane * (span // MASK_BITS) * MASK_BITS + column
    fields = _spread(PREPARE(look_up(parameters, corner + tl.arange(0, COLUMNS)), OPTIONS), 0)

    start = corner + band * (TILES * ROWS) * pitch
    end = tl.minimum(start + (TILES * ROWS) * pitch, (plane + 1) * span)
    while start < end:
        tile = Tile(start, pitch, pitch - column, end)
        if is_whole(tile, ROWS, COLUMNS):
            inputs = _load_tile(streams, tile, ROWS, COLUMNS, True)
            _store_tile(streams, tile, APPLY(inputs, fields, OPTIONS), True)
        else:
            inputs = _load_tile(streams, tile, ROWS, COLUMNS, False)
            _store_tile(streams, tile, APPLY(inputs, fields, OPTIONS), False)
        start += ROWS * pitch


def _run_length(nest: Nest) -> int:
    """Parameters change only at multiples of this; 0 if they never do."""
    for loop in nest:
        if blocks := [block for block, stride in zip(loop.blocks, loop.strides, strict=True) if stride]:
            return loop.pitch * math.gcd(loop.extent, *blocks)
    return 0


def _span_and_pitch(nest: Nest, size: int, columns: int) -> tuple[int, int]:
    """Of the planes that use each parameter most often."""

    def pitch_for(period: int) -> int:
        # A whole number of tiles, unless the row is so long that its one short tile does not matter.
        least = math.lcm(period, results.MASK_BITS)
        return least if least >= 64 * columns else math.lcm(period, columns)

    # The parameters repeat along each loop that moves none of them. Failing that, the array is a single row.
    repeats = [(loop.pitch * loop.extent, pitch_for(loop.pitch)) for loop in nest if not any(loop.strides)]
    choices = [(span, pitch) for span, pitch in repeats if span == size or span % results.MASK_BITS == 0]
    choices.append((size, ceil_div(size, columns) * columns))
    return max(choices, key=lambda choice: choice[0] / choice[1])


class _Tiling(NamedTuple):
    kernel: triton.JITFunction
    programs: int
    geometry: tuple[object, ...]  # the kernel's arguments between the parameters and the formula
    shape: tuple[int, ...]  # and its last ones


@lru_cache(maxsize=1024)
def _tiling(nest: Nest, size: int) -> _Tiling:
    run, (rows, columns) = _run_length(nest), _RUN_TILE
    if run == 0 or run >= columns:
        rows = tile_side(rows, ceil_div(size, columns), columns)
        uneven = pack_divisor(run) if run % columns else None
        return _Tiling(by_runs, ceil_div(size, rows * columns), (pack(size), uneven), (rows, columns))

    rows, columns = _COLUMN_TILE
    span, pitch = _span_and_pitch(nest, size, columns)
    columns = tile_side(columns, pitch, rows)
    rows = tile_side(rows, ceil_div(span, pitch * _TILES_PER_BAND), columns)
    strips, bands = ceil_div(pitch, columns), ceil_div(span, pitch * rows * _TILES_PER_BAND)
    planes = Planes(pack(span), pack(pitch // results.MASK_BITS), pack_divisor(strips), pack_divisor(bands))
    return _Tiling(by_columns, size // span * bands * strips, (planes,), (rows, columns, _TILES_PER_BAND))


def run_formula(
    call: Call, outputs: Outputs, formula: Formula, options: object, *others: int | float | Parameter
) -> None:
    """`formula.prepare` is given the call's parameters, and then `others`."""
    nest, inputs = nest_of(call), tuple(map(as_bytes, call.inputs))
    result = None if outputs.result is None else as_bytes(outputs.result)
    written = result, outputs.mask, outputs.codes, outputs.has_code
    streams = Streams(inputs, call.arguments.get("has_code"), *written)
    parameters = parameters_of(call, nest, *others)
    kernel, programs, geometry, shape = _tiling(nest, call.job.size)
    launch(kernel, programs, inputs[0].device, streams, parameters, *geometry, *formula, options, *shape)
