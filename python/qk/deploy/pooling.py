"""Pooling and resizing on integers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qk.deploy.grid import INT32, Grid
from qk.deploy.ops import OnRuntime
from qk.deploy.runtimes import Runtime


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

    def counts(self, x: Tensor) -> Tensor:
        """The divisor of each window of one image, which in some modes is less at the edges."""
        ones = x.new_ones((1, *x.shape[-len(self.size) :]), dtype=torch.float64)
        return (self.sum(ones) / self.average(ones)).round()[0]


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

    def _in_float(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(getattr(torch.ops.aten, self.op), self.overload)(x, *args, **kwargs)

    def forward(self, q: Tensor, *args: Any, **kwargs: Any) -> Any:
        # torch has few of these ops for integers, and float32 holds them exactly.
        zero_point = self.output_grid.zero_point
        result = self._in_float(q.float() - zero_point, *args, **kwargs)
        return map_values(lambda values: (values + zero_point).to(q.dtype), result)

    def extra_repr(self) -> str:
        return self.op


class _Average(OnRuntime):
    def __init__(self, name: str, input_grid: Grid, output_grid: Grid, runtime: Runtime) -> None:
        super().__init__()
        self.name, self.input_grid, self.output_grid, self.runtime = name, input_grid, output_grid, runtime

    def _check_count(self, count: int) -> None:
        span = self.input_grid.quant_max - self.input_grid.quant_min
        if count * span > INT32.max:
            raise ValueError(
                f"{self.name}: a sum of {count} values of {self.input_grid.dtype} may not fit int32. Give "
                "its input fewer bits, or average in two stages."
            )


class Mean(_Average):
    """The average over whole dimensions."""

    def __init__(
        self,
        name: str,
        dims: tuple[int, ...],
        keepdim: bool,
        input_grid: Grid,
        output_grid: Grid,
        runtime: Runtime,
    ) -> None:
        super().__init__(name, input_grid, output_grid, runtime)
        self.dims, self.keepdim = dims, keepdim

    def forward(self, q: Tensor) -> Tensor:
        return self.runtime.mean(self, q)


class AveragePool(_Average):
    """The average in each window."""

    def __init__(
        self, name: str, window: Window, input_grid: Grid, output_grid: Grid, runtime: Runtime
    ) -> None:
        super().__init__(name, input_grid, output_grid, runtime)
        self.window = window
        self._check_count(math.prod(window.size))

    def forward(self, q: Tensor) -> Tensor:
        return self.runtime.average_pool(self, q)


class Resize(OnRuntime):
    """Bilinear interpolation of the last two dimensions, to a `size` or else by whole `factors`."""

    def __init__(
        self, factors: tuple[int, ...] | None, align_corners: bool, grid: Grid, runtime: Runtime
    ) -> None:
        super().__init__()
        self.factors, self.align_corners, self.output_grid, self.runtime = (
            factors,
            align_corners,
            grid,
            runtime,
        )

    @property
    def input_grid(self) -> Grid:
        return self.output_grid

    def forward(self, q: Tensor, size: Sequence[int] | None = None) -> Tensor:
        return self.runtime.resize(self, q, self._size(q, size))

    def _size(self, q: Tensor, size: Sequence[int] | None) -> Sequence[int]:
        return size or [old * factor for old, factor in zip(q.shape[-2:], self.factors or (), strict=True)]
