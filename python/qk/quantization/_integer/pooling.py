"""Pooling on integers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qk.quantization._integer.grid import INT32, Grid


@dataclass(frozen=True)
class Window:
    """The arguments of a 1-D or 2-D average pooling, with one entry for each dimension."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    ceil_mode: bool = False
    count_include_pad: bool = True

    def average(self, x: Tensor) -> Tensor:
        pool = F.avg_pool1d if len(self.size) == 1 else F.avg_pool2d
        return pool(x, self.size, self.stride, self.padding, self.ceil_mode, self.count_include_pad)

    def sum(self, x: Tensor) -> Tensor:
        if len(self.size) == 2:
            return F.avg_pool2d(x, self.size, self.stride, self.padding, self.ceil_mode, divisor_override=1)
        one_row = Window((1, *self.size), (1, *self.stride), (0, *self.padding), ceil_mode=self.ceil_mode)
        return one_row.sum(x.unsqueeze(-2)).squeeze(-2)


def map_values(function: Callable[[Tensor], Tensor], result: Any) -> Any:
    """For the result of an op that may give indices after its values."""
    return function(result) if isinstance(result, Tensor) else (function(result[0]), *result[1:])


class Selection(nn.Module):
    """An ATen op that only picks values of its input, or pads with 0: max pooling, above all."""

    def __init__(self, op: str, overload: str, grid: Grid) -> None:
        super().__init__()
        self.op, self.overload, self.output_grid = op, overload, grid

    @property
    def input_grid(self) -> Grid:
        return self.output_grid

    def in_float(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(getattr(torch.ops.aten, self.op), self.overload)(x, *args, **kwargs)

    def forward(self, q: Tensor, *args: Any, **kwargs: Any) -> Any:
        # torch has few of these ops for integers, and float32 holds them exactly.
        zero_point = self.output_grid.zero_point
        result = self.in_float(q.float() - zero_point, *args, **kwargs)
        return map_values(lambda values: (values + zero_point).to(q.dtype), result)

    def extra_repr(self) -> str:
        return self.op


class _Average(nn.Module):
    def __init__(self, name: str, input_grid: Grid, output_grid: Grid, target: str) -> None:
        super().__init__()
        self.name, self.input_grid, self.output_grid, self.target = name, input_grid, output_grid, target

    def check_count(self, count: int) -> None:
        span = self.input_grid.quant_max - self.input_grid.quant_min
        if count * span > INT32.max:
            raise ValueError(
                f"{self.name}: a sum of {count} values of {self.input_grid.dtype} may not fit int32. Give "
                "its input fewer bits, or average in two stages."
            )

    def _divide(self, sums: Tensor, count: Tensor | int, axis: int | None = None) -> Tensor:
        step = self.input_grid.scale
        return self.output_grid.rescale(sums.to(torch.int32), step, count, axis=axis, target=self.target)


class Mean(_Average):
    """The average over whole dimensions: an exact sum, requantized."""

    def __init__(
        self,
        name: str,
        dims: tuple[int, ...],
        keepdim: bool,
        input_grid: Grid,
        output_grid: Grid,
        target: str,
    ) -> None:
        super().__init__(name, input_grid, output_grid, target)
        self.dims, self.keepdim = dims, keepdim

    def forward(self, q: Tensor) -> Tensor:
        count = math.prod([q.shape[dim] for dim in self.dims])
        self.check_count(count)
        return self._divide((q.int() - self.input_grid.zero_point).sum(self.dims, self.keepdim), count)


class AveragePool(_Average):
    """The average in each window: an exact sum, requantized, unless the target sums in float32."""

    def __init__(self, name: str, window: Window, input_grid: Grid, output_grid: Grid, target: str) -> None:
        super().__init__(name, input_grid, output_grid, target)
        self.window = window
        self.check_count(math.prod(window.size))

    def forward(self, q: Tensor) -> Tensor:
        window, grid = self.window, self.output_grid
        image = tuple(q.shape[-len(window.size) :])
        ones = q.new_ones((1, *image), dtype=torch.float64)
        count = (window.sum(ones) / window.average(ones)).round()[0]  # less at the edges, in some modes

        if self.target == "onnxruntime" and (image != window.size or any(window.padding)):
            # A quarter of the 2x2 averages are ties, and QLinearAveragePool's rounding errors decide them.
            average = window.sum(self.input_grid.dequantize(q)) / count.float()
            return grid.round_unsigned(average / grid.scale + (grid.zero_point + grid.unsigned_offset))

        sums = window.sum(q.double() - self.input_grid.zero_point)
        return self._divide(sums.flatten(-len(image)), count.flatten(), axis=-1).reshape(sums.shape)
