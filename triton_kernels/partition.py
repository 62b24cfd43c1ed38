"""How a reduction is shared out among programs, so that no atomics are needed.

Each value of a parameter is an "owner", and the elements that use it are its "members". A program takes a
slice of the members of a few owners. The slices depend only on the shapes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import triton
import triton.language as tl

from .launch import ceil_div, tile_side
from .nest import Axis, Nest, coordinate, offset
from .words import Divisor, pack, pack_divisor, quotient, remainder, unpack

ENOUGH_PROGRAMS = 2048
PACK_SIZE = 8  # elements that are one 16-byte access in the narrowest dtype
_LONG = 256  # members in a stretch of memory, from which a tile has just one owner
_FEW = 4  # and up to which it has the most
_LEAST_SLICE = 128  # members, so that the partial results take a bit per element at most


class IndexSpace(NamedTuple):
    """Numbers the owners, or one owner's members. A number's coordinates give its element's offset."""

    size: int
    axes: tuple[Axis, ...]
    pitches: tuple[int, ...]


class ShortBlock(NamedTuple):
    """A loop whose last block lacks some members."""

    owner: Axis
    member: Axis
    block: int
    extent: int


class Partition(NamedTuple):
    owners: IndexSpace
    members: IndexSpace
    short_blocks: tuple[ShortBlock, ...]
    owner_tiles: Divisor
    slice_length: int


class Share(NamedTuple):
    """A program's part: members [start, end) of each `owner`."""

    owner: tl.tensor
    exists: tl.tensor  # the last tile may have spare owners
    first: tl.tensor  # each one's member 0
    slice_number: tl.tensor
    start: tl.tensor
    end: tl.tensor


@triton.jit
def locate(number: tl.tensor, space: IndexSpace) -> tl.tensor:
    return offset([coordinate(number, axis) for axis in space.axes], space.pitches)


@triton.jit
def _is_present(owner: tl.tensor, member: tl.tensor, loop: ShortBlock) -> tl.tensor:
    position = coordinate(owner, loop.owner) * unpack(loop.block) + coordinate(member, loop.member)
    return position < unpack(loop.extent)


@triton.jit
def share_of(partition: Partition, OWNERS: tl.constexpr, MEMBER_AXIS: tl.constexpr) -> Share:
    program = tl.program_id(0).to(tl.int64)
    owner = remainder(program, partition.owner_tiles) * OWNERS + tl.expand_dims(
        tl.arange(0, OWNERS), MEMBER_AXIS
    )
    slice_number = quotient(program, partition.owner_tiles)
    start = slice_number * unpack(partition.slice_length)
    end = tl.minimum(start + unpack(partition.slice_length), unpack(partition.members.size))
    return Share(
        owner,
        owner < unpack(partition.owners.size),
        locate(owner, partition.owners),
        slice_number,
        start,
        end,
    )


@triton.jit
def place_members(partition: Partition, share: Share, member: tl.tensor) -> tl.tuple:
    """Their indices, and which of them are the share's."""
    valid = share.exists & (member < share.end)
    present = [_is_present(share.owner, member, loop) for loop in partition.short_blocks]
    for i in tl.static_range(len(present)):
        valid &= present[i]
    return share.first + locate(member, partition.members), valid


def index_space(dimensions: Sequence[tuple[int, int]], least_rank: int) -> IndexSpace:
    """From (extent, pitch) pairs, innermost first. Padding makes a batch of 1 look like any other."""
    dimensions = [*dimensions, *[(1, 0)] * (least_rank - len(dimensions))]
    axes, count = [], 1
    for d, (extent, _) in enumerate(dimensions):
        is_outermost = d == len(dimensions) - 1
        axes.append(Axis(pack_divisor(count) if d else None, None if is_outermost else pack_divisor(extent)))
        count *= extent
    return IndexSpace(pack(count), tuple(axes), tuple(pack(pitch) for _, pitch in dimensions))


def blocks_of(nest: Nest, p: int) -> tuple[int, ...]:
    """For each loop, how many of its indices share a value of parameter p."""
    return tuple(loop.blocks[p] if loop.strides[p] else loop.extent for loop in nest)


class Tiles(NamedTuple):
    """Owners and members in a tile, for long and for short stretches of members, and for the shortest."""

    long: tuple[int, int]
    short: tuple[int, int]
    few: tuple[int, int]


def in_packs(nest: Nest, blocks: tuple[int, ...]) -> tuple[Nest, tuple[int, ...], int]:
    """Both counted in packs, and a pack's size. Its elements have one owner, or each another."""
    (inner, *outer), run = nest, blocks[0]
    size = PACK_SIZE if inner.extent % PACK_SIZE == 0 and (run == 1 or run % PACK_SIZE == 0) else 1
    loops = inner._replace(extent=inner.extent // size), *(o._replace(pitch=o.pitch // size) for o in outer)
    return loops, (ceil_div(run, size), *blocks[1:]), size


@lru_cache(maxsize=1024)
def partition_of(
    nest: Nest, blocks: tuple[int, ...], tiles: Tiles
) -> tuple[Partition, int, int, tuple[int, int, int]]:
    """With its numbers of owner tiles and of slices, and the kernel's OWNERS, MEMBERS and MEMBER_AXIS."""
    owners: list[tuple[int, int]] = []
    members: list[tuple[int, int]] = []
    short = []
    for loop, block in zip(nest, blocks, strict=True):
        if loop.extent % block:
            short.append((len(owners), len(members), pack(block), pack(loop.extent)))
        if block < loop.extent:
            owners.append((ceil_div(loop.extent, block), block * loop.pitch))
        if block > 1:
            members.append((block, loop.pitch))
    owner_space, member_space = index_space(owners, 1), index_space(members, 2 if owners else 1)
    short_blocks = tuple(
        ShortBlock(owner_space.axes[o], member_space.axes[m], *rest) for o, m, *rest in short
    )

    counts = math.prod(extent for extent, _ in owners), math.prod(blocks)
    tile = (
        tiles.long
        if not owners or blocks[0] >= _LONG
        else tiles.few
        if 1 < blocks[0] <= _FEW
        else tiles.short
    )
    tile_owners, tile_members = map(tile_side, tile, counts)
    # Neighbours in memory go along the tile's last axis, so that a warp's accesses coalesce.
    member_axis = int(not owners or blocks[0] > 1)
    owner_tiles = ceil_div(counts[0], tile_owners)
    least_length = max(_LEAST_SLICE, counts[1] * owner_tiles // ENOUGH_PROGRAMS)
    length = ceil_div(least_length, tile_members) * tile_members
    partition = Partition(owner_space, member_space, short_blocks, pack_divisor(owner_tiles), pack(length))
    return partition, owner_tiles, ceil_div(counts[1], length), (tile_owners, tile_members, member_axis)
