"""Ops that only move integers about."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qk.deploy.export.tflite.layout import Unwritable, Value, Writer, channels_last, plain

_RESHAPING = (
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "ravel"),
    *("contiguous", "clone", "detach", "alias"),
)
_PERMUTING = ("permute", "transpose", "t", "numpy_T", "mT", "swapaxes", "swapdims", "movedim", "moveaxis")
_SLICING = ("slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind")


def move(writer: Writer, name: str, x: Value, apply: Callable[[Tensor], Any]) -> Any:
    """`apply` runs the op on a stand-in for x. What it does to that one's strides tells what it did."""
    probe = torch.empty(x.shape, device="meta")
    if name in _RESHAPING:
        return writer.reshaped(x, apply(probe).shape)
    if name in _PERMUTING:
        order = apply(probe.as_strided(x.shape, plain(len(x.shape)))).stride()
        moved = replace(x, tensor=writer.tensor(x, x.order), data=None, reshapes=None)
        return replace(
            moved, shape=tuple(x.shape[dim] for dim in order), order=tuple(map(order.index, x.order))
        )
    if name not in _SLICING:
        raise Unwritable(f"qk does not write {name} to a .tflite file. Move it out of the model")
    # Each dimension's coordinates, as the op leaves them.
    grids = torch.meshgrid(*map(torch.arange, x.shape), indexing="ij")
    results = [apply(grid) for grid in grids]
    if isinstance(results[0], Tensor):
        return _part(writer, x, results)
    return [_part(writer, x, coordinates) for coordinates in zip(*results, strict=True)]


def _part(writer: Writer, x: Value, coordinates: Sequence[Tensor]) -> Value:
    kept = [each.unique().tolist() for each in coordinates]
    if not all(kept):
        raise Unwritable("LiteRT cannot hold an empty slice")
    spans = [range(each[0], each[-1] + 1, each[1] - each[0] if each[1:] else 1) for each in kept]
    return writer.reshaped(sliced(writer, x, spans), coordinates[0].shape)


def sliced(writer: Writer, x: Value, spans: Sequence[range]) -> Value:
    if (shape := tuple(map(len, spans))) == x.shape:
        return x
    if len(shape) > 4:  # too many for TFLite Micro, so one is cut at a time, with those on each side merged
        dim = next(dim for dim, size in enumerate(shape) if size != x.shape[dim])
        before, size = math.prod(x.stored_shape[: x.order.index(dim)]), x.shape[dim]
        flat = writer.viewed(x, (before, size, math.prod(x.shape) // (before * size)))
        flat = sliced(writer, flat, [range(before), spans[dim], range(flat.shape[2])])
        x = writer.viewed(flat, (*shape[: dim + 1], *x.shape[dim + 1 :]), x.order)
        return sliced(writer, x, [*map(range, shape[: dim + 1]), *spans[dim + 1 :]])
    bounds = ([getattr(spans[dim], field) for dim in x.order] for field in ("start", "stop", "step"))
    inputs = [writer.tensor(x, x.order), *map(writer.integers, bounds)]
    return writer.op("STRIDED_SLICE", inputs, shape, x.order, x.grid, offset=False)


def shuffled(writer: Writer, name: str, x: Value, factor: int, shape: Sequence[int]) -> Value:
    """A channel shuffle, a pixel shuffle or its inverse, as one transposition with the channels last."""
    rank = len(shape)
    order = channels_last(rank) if name == "channel_shuffle" else (*range(rank - 3), -2, -1, -3)
    order = tuple(dim % rank for dim in order)
    x = Value(writer.tensor(x, order), x.shape, order, x.grid)
    *outer, width, channels = x.stored_shape
    rows = math.prod(outer)
    sizes, axes = {
        "channel_shuffle": ((rows * width, factor, channels // factor), (0, 2, 1)),
        "pixel_shuffle": ((rows, width, channels // factor**2, factor, factor), (0, 3, 1, 4, 2)),
        "pixel_unshuffle": ((rows // factor, factor, width // factor, factor, channels), (0, 2, 4, 1, 3)),
    }[name]
    return writer.viewed(writer.transposed(x, sizes, axes), shape, order)


def padded(writer: Writer, x: Value, pads: Sequence[Sequence[int]], fill: int | str | None = None) -> Value:
    """By a (before, after) for each of the last dimensions, with 0.0, a code, or by "reflect"."""
    pads = [*[(0, 0)] * (len(x.shape) - len(pads)), *pads]
    cuts = [
        range(max(-before, 0), size - max(-after, 0))
        for size, (before, after) in zip(x.shape, pads, strict=True)
    ]
    x, pads = sliced(writer, x, cuts), [[max(pad, 0) for pad in pair] for pair in pads]
    if not any(map(any, pads)):
        return x
    shape = [size + sum(pair) for size, pair in zip(x.shape, pads, strict=True)]
    inputs = [writer.tensor(x, x.order), writer.integers([pads[dim] for dim in x.order])]
    if fill == "reflect":
        return writer.op("MIRROR_PAD", inputs, shape, x.order, x.grid, mode=0)
    if isinstance(fill, int) and x.grid is not None:
        return writer.op("PADV2", [*inputs, writer.code(fill, x.grid)], shape, x.order, x.grid)
    return writer.op("PAD", inputs, shape, x.order, x.grid)


def concatenated(writer: Writer, parts: Sequence[Value], dim: int, shape: Sequence[int]) -> Value:
    """TFLite Micro takes at most ten at once."""
    parts = [part for part in parts if all(part.shape)]
    if len(parts) > 10:
        first = concatenated(writer, parts[:10], dim, shape)
        return concatenated(writer, [first, *parts[10:]], dim, shape)
    order, dim, shape = leading(parts).order, dim % len(shape), list(shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    inputs = [writer.tensor(part, order) for part in parts]
    return writer.op("CONCATENATION", inputs, shape, order, parts[0].grid, axis=order.index(dim))


def leading(values: Sequence[Value]) -> Value:
    """The one whose order the others are to take: the largest of those that are written already."""
    return max(values, key=lambda value: (value.tensor is not None, torch.Size(value.shape).numel()))
