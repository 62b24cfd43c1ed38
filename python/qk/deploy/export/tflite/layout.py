"""Tensors of the file, each standing for one of torch's with its dimensions in another order.

A permutation in the model only changes that order. So a TRANSPOSE is written only where an operator needs
another order than its input has, and an image stays NHWC from one convolution to the next.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qk.deploy.export.tflite.file import File
from qk.deploy.grid import Grid

Order = tuple[int, ...]

# The most dimensions that every runtime's kernel takes.
_MAX_RANKS = {
    **dict.fromkeys(("TRANSPOSE", "PAD", "PADV2", "MIRROR_PAD"), 5),
    **dict.fromkeys(("ADD", "SUB", "MUL", "CONCATENATION"), 6),
}


class Unwritable(Exception):
    """Says why, and what to do. The op's name is put in front."""


@dataclass(frozen=True)
class Value:
    """The file's `tensor` holds torch's `permute(order)`. With no tensor, it is yet to be written."""

    tensor: int | None
    shape: tuple[int, ...]  # torch's
    order: Order
    grid: Grid | None  # None for floats
    data: Tensor | None = None  # of a constant, which is written in whatever order it is needed
    reshapes: Value | None = None  # what it is a reshaping of

    @property
    def stored_shape(self) -> list[int]:
        return [self.shape[dim] for dim in self.order]


def plain(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def _moves(value: Value, order: Order) -> bool:
    """Whether the elements would be in another sequence."""
    return [dim for dim in value.order if value.shape[dim] > 1] != [
        dim for dim in order if value.shape[dim] > 1
    ]


class Writer:
    def __init__(self) -> None:
        self.file, self.name = File(), "input"  # of the op that is being written
        self._written: dict[tuple[int, Order], tuple[Value, int]] = {}

    def new(self, shape: Sequence[int], order: Order, grid: Grid | None) -> Value:
        stored = [shape[dim] for dim in order]
        if grid is None:
            return Value(self.file.tensor(self.name, stored, torch.float32), tuple(shape), order, None)
        check_grid(grid)
        tensor = self.file.tensor(self.name, stored, grid.dtype, grid.scale, int(grid.zero_point))
        return Value(tensor, tuple(shape), order, grid)

    def op(
        self,
        op: str,
        inputs: Sequence[int],
        shape: Sequence[int],
        order: Order,
        grid: Grid | None,
        **options: Any,
    ) -> Value:
        if len(shape) > _MAX_RANKS.get(op, len(shape)):
            raise Unwritable(
                f"LiteRT's {op} takes at most {_MAX_RANKS[op]} dimensions, but this needs {len(shape)}. "
                "Flatten some of them first"
            )
        result = self.new(shape, order, grid)
        assert result.tensor is not None
        self.file.operator(op, inputs, result.tensor, **options)
        return result

    def integers(self, values: Sequence[Any]) -> int:
        return self.file.integers(f"{self.name}.operand", values)

    def code(self, code: int, grid: Grid) -> int:
        """A constant of one element."""
        return self.tensor(Value(None, (1,), (0,), grid, torch.tensor([code], dtype=grid.dtype)), (0,))

    def reshaped(self, value: Value, shape: Sequence[int]) -> Value:
        if tuple(shape) == value.shape:
            return value
        data = None if value.data is None else value.data.reshape(shape)
        return Value(None, tuple(shape), plain(len(shape)), value.grid, data, value.reshapes or value)

    def viewed(self, value: Value, shape: Sequence[int], order: Order | None = None) -> Value:
        """The file's elements, in the sequence that they have, as another tensor's."""
        view = Value(None, tuple(shape), order or plain(len(shape)), value.grid)
        result = self._reshape(self.tensor(value, value.order), view, view.order)
        return replace(view, tensor=result) if isinstance(result, int) else result

    def transposed(self, value: Value, sizes: Sequence[int], axes: Sequence[int]) -> Value:
        """The file's elements, viewed with these sizes and permuted. Neighbours that stay so are merged."""
        kept = [dim for dim, size in enumerate(sizes) if size > 1]
        runs: list[list[int]] = []
        for place in (kept.index(dim) for dim in axes if dim in kept):
            if runs and runs[-1][-1] == place - 1:
                runs[-1].append(place)
            else:
                runs.append([place])
        if len(runs) < 2:
            return value
        before = sorted(runs)
        merged = [math.prod(sizes[kept[place]] for place in run) for run in before]
        order = tuple(map(before.index, runs))
        if len(order) > _MAX_RANKS["TRANSPOSE"]:  # the first two are made neighbours, and are then merged
            step = [dim for dim in range(len(order)) if dim != order[1]]
            step.insert(step.index(order[0]) + 1, order[1])
            value = self.transposed(value, merged, step)
            return self.transposed(value, [merged[dim] for dim in step], list(map(step.index, order)))
        x = self.viewed(value, merged)
        return self.op("TRANSPOSE", [self.tensor(x, x.order), self.integers(order)], x.shape, order, x.grid)

    def tensor(self, value: Value, order: Order) -> int:
        """The tensor that holds it in this order."""
        if value.tensor is not None and value.order == order:
            return value.tensor
        if (id(value), order) not in self._written:
            self._written[id(value), order] = value, self._write(value, order)
        return self._written[id(value), order][1]

    def _write(self, value: Value, order: Order) -> int:
        if value.data is not None and value.grid is not None:
            check_grid(grid := value.grid)
            return self.file.constant(
                f"{self.name}.operand", value.data.permute(order), grid.scale, int(grid.zero_point)
            )
        result: Any
        if (source := value.reshapes) is not None and (kept := _order_before(source, value, order)):
            result = self._reshape(self.tensor(source, kept), value, order)
        elif _moves(value, order) and len(order) > _MAX_RANKS["TRANSPOSE"]:
            moved = self.transposed(value, value.stored_shape, list(map(value.order.index, order)))
            result = self.viewed(moved, value.shape, order)
        elif _moves(value, order):
            axes = self.integers([value.order.index(dim) for dim in order])
            result = self.op(
                "TRANSPOSE", [self.tensor(value, value.order), axes], value.shape, order, value.grid
            )
        elif source is not None:
            own = plain(len(source.shape))
            result = self._reshape(
                self.tensor(source, own if _moves(source, own) else source.order), value, order
            )
        else:
            result = self._reshape(self.tensor(value, value.order), value, order)
        return result if isinstance(result, int) else result.tensor

    def _reshape(self, tensor: int, value: Value, order: Order) -> Value | int:
        stored = replace(value, order=order).stored_shape
        if self.file.tensors[tensor].shape == stored:
            return tensor
        return self.op("RESHAPE", [tensor, self.integers(stored)], value.shape, order, value.grid)


def _order_before(source: Value, value: Value, order: Order) -> Order | None:
    """The source's own order, if its elements are then already in the sequence that is wanted."""
    indices = torch.arange(torch.Size(source.shape).numel())
    stored, wanted = (
        indices.view(source.shape).permute(source.order),
        indices.view(value.shape).permute(order),
    )
    return source.order if torch.equal(stored.flatten(), wanted.flatten()) else None


def check_grid(grid: Grid) -> None:
    remedy = "Prepare the model with QuantizerConfig.presets.litert()"
    if grid.dtype not in (torch.int8, torch.int16):
        raise Unwritable(f"LiteRT's activations are int8 or int16, but one here is {grid.dtype}. {remedy}")
    if grid.dtype == torch.int16 and grid.zero_point != 0:
        raise Unwritable(
            f"LiteRT's int16 activations have a zero point of 0, but one here has {int(grid.zero_point)}. "
            'Prepare the model with QuantizerConfig.presets.litert(activations="int16")'
        )
    if grid.has_own_rounding:
        raise Unwritable(
            f"LiteRT cannot be told to round {grid.rounding}. Leave the spec's rounding as it is"
        )
