"""Loads and stores of one tile of the dense arrays.

Triton uses 16-byte accesses only if it can prove that each is aligned, and wholly inside or outside the mask.
Sizes are hidden from it, so each kernel has two paths: whole tiles go unmasked, and those at an edge go
element by element. Triton checks the pointers' own alignment at each launch.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from qk._ops import results

from .lanes import narrow, widen

MASK_BITS = tl.constexpr(results.MASK_BITS)


class Tile(NamedTuple):
    """Rows that are `pitch` apart. Both `start` and `pitch` keep the words of the mask whole."""

    start: tl.tensor
    pitch: tl.tensor
    width: tl.tensor  # columns from here on belong to another tile
    end: tl.tensor  # and so do elements from here on


@triton.jit
def flat_tile(size: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Tile:
    """This program's share of an array that is cut into equal pieces."""
    columns = tl.full((), COLUMNS, tl.int64)
    return Tile(tl.program_id(0).to(tl.int64) * (ROWS * COLUMNS), columns, columns, size)


@triton.jit
def is_whole(tile: Tile, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return (tile.width >= COLUMNS) & (tile.start + (ROWS - 1) * tile.pitch + COLUMNS <= tile.end)


@triton.jit
def place(tile: Tile, row: tl.tensor, column: tl.tensor, WHOLE: tl.constexpr) -> tl.tuple:
    """The elements' indices, and which of them are the tile's."""
    first = tile.start + row * tile.pitch
    index = first + column
    if WHOLE:
        return index, tl.full(index.shape, True, tl.int1)
    else:
        # One limit for each row keeps 64-bit comparisons, and their registers, away from the elements.
        count = tl.maximum(tl.minimum(tile.end - first, tile.width), 0)
        return index, column < tl.minimum(count, 1 << 30).to(tl.int32)


@triton.jit
def place_all(tile: Tile, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WHOLE: tl.constexpr) -> tl.tuple:
    return place(tile, tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :], WHOLE)


@triton.jit
def load(array: tl.tensor, index: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return widen(tl.load(array + index, valid))


@triton.jit
def store(array: tl.tensor, index: tl.tensor, valid: tl.tensor, value: tl.tensor) -> None:
    tl.store(array + index, narrow(value, array.dtype.element_ty), valid)


@triton.jit
def flag_words(flags: tl.tensor) -> tl.tensor:
    """In row-major order, element i's flag is bit i % 32 of word i // 32."""
    bits = tl.reshape(flags.to(tl.int32), (flags.numel // MASK_BITS, MASK_BITS))
    return tl.sum(bits << tl.arange(0, MASK_BITS)[None, :], 1)


@triton.jit
def _place_words(tile: Tile, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WHOLE: tl.constexpr) -> tl.tuple:
    first = tl.arange(0, ROWS * COLUMNS // MASK_BITS) * MASK_BITS
    index, valid = place(tile, first // COLUMNS, first % COLUMNS, WHOLE)
    return index // MASK_BITS, valid


@triton.jit
def store_flags(mask: tl.tensor, tile: Tile, flags: tl.tensor, WHOLE: tl.constexpr) -> None:
    index, valid = _place_words(tile, flags.shape[0], flags.shape[1], WHOLE)
    tl.store(mask + index, flag_words(flags), valid)


@triton.jit
def store_row_flags(
    mask: tl.tensor, flags: tl.tensor, first: tl.tensor, exists: tl.tensor, left: tl.tensor
) -> None:
    """For a tile whose rows start at `first`, and have `left` elements from there on."""
    WORDS: tl.constexpr = flags.shape[1] // MASK_BITS
    column = tl.arange(0, WORDS)[None, :] * MASK_BITS
    words = tl.reshape(flag_words(flags), (flags.shape[0], WORDS))
    tl.store(mask + (first + column) // MASK_BITS, words, exists[:, None] & (column < left))


@triton.jit
def load_flags(
    mask: tl.tensor, tile: Tile, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    index, valid = _place_words(tile, ROWS, COLUMNS, WHOLE)
    bits = tl.load(mask + index, valid)[:, None] >> tl.arange(0, MASK_BITS)[None, :] & 1
    return tl.reshape(bits, (ROWS, COLUMNS)) != 0
