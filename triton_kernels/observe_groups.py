"""Observes groups of any shape: a whole tensor, channels on any axis, or tiles.

One kernel finds the ranges of slices, as an array of (slice, end, group). The upper ends are negated there,
so that one minimum merges the slices. Another kernel then moves the state on.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from qk._ops.plan import Call

from .formula import Options
from .lanes import INF
from .launch import INTERPRETED, ceil_div, launch, tile_side
from .nest import Nest, coordinate, offset
from .observer import Observer, ends_of, observer_of, step
from .parameters import Parameter, axes_and_strides, read_single
from .partition import (
    ENOUGH_PROGRAMS,
    Partition,
    Tiles,
    blocks_of,
    in_packs,
    partition_of,
    place_members,
    share_of,
)
from .tile import load
from .words import pack, unpack

_STRETCH = 4096  # of a whole tensor, in one turn
_OF_ELEMENTS = Tiles(long=(1, 512), short=(32, 32), few=(32, 32))
_OF_PACKS = Tiles(long=(1, 256), short=(8, 32), few=(64, 4))
_GROUPS = 128


@triton.jit
def tensor_ranges(
    x: tl.tensor, ranges: tl.tensor, enabled: Parameter, size: tl.tensor, STRETCH: tl.constexpr
) -> None:
    """A slice is every so many stretches. The one that ends the tensor goes element by element."""
    if read_single(enabled) != 0:
        low, high = tl.full((), INF, tl.float32), tl.full((), -INF, tl.float32)
        lanes, start = tl.arange(0, STRETCH), tl.program_id(0).to(tl.int64) * STRETCH
        while start < unpack(size):
            left = tl.minimum(unpack(size) - start, STRETCH).to(tl.int32)
            if left == STRETCH:
                ends = ends_of(load(x + start, lanes, None), True)
            else:
                ends = ends_of(load(x + start, lanes, lanes < left), lanes < left)
            low, high = tl.minimum(low, tl.min(ends[0])), tl.maximum(high, tl.max(ends[1]))
            start += tl.num_programs(0) * STRETCH
        tl.store(ranges + 2 * tl.program_id(0), low)
        tl.store(ranges + 2 * tl.program_id(0) + 1, -high)


@triton.jit
def group_ranges(
    x: tl.tensor,
    ranges: tl.tensor,
    enabled: Parameter,
    groups: tl.tensor,
    axes: tl.tuple,
    strides: tl.tuple,
    partition: Partition,
    OWNERS: tl.constexpr,
    MEMBERS: tl.constexpr,
    MEMBER_AXIS: tl.constexpr,
    PACK: tl.constexpr,
    BUNDLED: tl.constexpr,
) -> None:
    """The partition counts in packs. BUNDLED says that each element of a pack is in a group of its own."""
    if read_single(enabled) != 0:
        share = share_of(partition, OWNERS, MEMBER_AXIS)
        lanes, places = (
            tl.expand_dims(tl.arange(0, MEMBERS), 1 - MEMBER_AXIS),
            tl.arange(0, PACK)[None, None, :],
        )
        low = tl.full(((share.owner + lanes)[:, :, None] + places).shape, INF, tl.float32)
        high, start = -low, share.start
        while start < share.end:
            index, valid = place_members(partition, share, start + lanes)
            ends = ends_of(load(x, index[:, :, None] * PACK + places, valid[:, :, None]), valid[:, :, None])
            low, high = tl.minimum(low, ends[0]), tl.maximum(high, ends[1])
            start += MEMBERS

        element = share.first[:, :, None] * PACK + (places if BUNDLED else 0)
        group = offset([coordinate(element, axis) for axis in axes], strides)
        for end in tl.static_range(2):
            least = tl.min((low, -high)[end], MEMBER_AXIS, keep_dims=True)
            least = least if BUNDLED else tl.min(least, 2, keep_dims=True)
            row = ranges + (2 * share.slice_number + end) * unpack(groups)
            tl.store(row + group, least, share.exists[:, :, None])


@triton.jit
def update_groups(
    ranges: tl.tensor, observer: Observer, groups: tl.tensor, OPTIONS: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    exists = group < unpack(groups)
    low, high = tl.load(ranges + group, exists), -tl.load(ranges + unpack(groups) + group, exists)
    step(observer, group, exists, low, high, OPTIONS)


@triton.jit
def update_tensor(
    ranges: tl.tensor, observer: Observer, slices: tl.tensor, OPTIONS: tl.constexpr, SLICES: tl.constexpr
) -> None:
    """One group's slices are few enough to merge here, which saves a launch."""
    row, group = tl.arange(0, SLICES), tl.zeros((1,), tl.int64)
    ends = [tl.load(ranges + 2 * row + end, row < unpack(slices), INF) for end in (0, 1)]
    low, high = tl.min(ends[0], 0, keep_dims=True), -tl.min(ends[1], 0, keep_dims=True)
    step(observer, group, group == 0, low, high, OPTIONS)


def _observe_tensor(x: Tensor, observer: Observer, options: Options) -> None:
    stretch, most = tile_side(_STRETCH, x.numel() // 2), 2 if INTERPRETED else ENOUGH_PROGRAMS
    slices = min(ceil_div(x.numel(), stretch), most)
    ranges = observer.state[0].new_empty(slices, 2)
    launch(tensor_ranges, slices, x.device, x, ranges, observer.enabled, pack(x.numel()), stretch)
    launch(update_tensor, 1, x.device, ranges, observer, pack(slices), options, most)


def _of_groups(x: Tensor, observer: Observer, nest: Nest) -> Tensor:
    blocks = blocks_of(nest, 0)
    packs, shared, size = in_packs(nest, blocks)
    partition, owner_tiles, slices, shape = partition_of(
        packs, shared, _OF_PACKS if size > 1 else _OF_ELEMENTS
    )

    groups, (axes, strides) = observer.state[0].numel(), axes_and_strides(nest)
    ranges = observer.state[0].new_empty(slices, 2, groups)
    arguments = x, ranges, observer.enabled, pack(groups), axes, strides[0], partition
    launch(group_ranges, owner_tiles * slices, x.device, *arguments, *shape, size, blocks[0] == 1)
    return ranges


def observe_groups(call: Call, nest: Nest, options: Options) -> None:
    (x,), observer = call.inputs, observer_of(call)
    groups = observer.state[0].numel()
    if groups == 1:
        return _observe_tensor(x, observer, options)
    ranges = _of_groups(x, observer, nest)
    merged = ranges if len(ranges) == 1 else ranges.amin(0)
    tile = tile_side(_GROUPS, groups)
    launch(update_groups, ceil_div(groups, tile), x.device, merged, observer, pack(groups), options, tile)
