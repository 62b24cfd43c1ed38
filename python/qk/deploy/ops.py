"""The ways on and off a grid, and the integer ops that work element by element.

An op holds its grids and tensors. Its runtime does the arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from qk.deploy.grid import Grid
from qk.deploy.runtimes import Runtime, runtime_for


class OnRuntime(nn.Module):
    """An op whose arithmetic is its runtime's. `target` is that runtime's name, and may be set."""

    runtime: Runtime

    @property
    def target(self) -> str:
        return self.runtime.name

    @target.setter
    def target(self, name: str) -> None:
        self.runtime = runtime_for(name)


class QuantizeActivation(OnRuntime):
    def __init__(self, output_grid: Grid, runtime: Runtime) -> None:
        super().__init__()
        self.output_grid, self.runtime = output_grid, runtime

    def forward(self, x: Tensor) -> Tensor:
        return self.runtime.quantize(self, x)


class Constant(nn.Module):
    """A parameter that is an operand of an integer op."""

    values: Tensor

    def __init__(self, values: Tensor, output_grid: Grid) -> None:
        super().__init__()
        self.output_grid = output_grid
        self.register_buffer("values", output_grid.quantize(values.detach()))

    def forward(self) -> Tensor:
        return self.values


class GivesFloats(nn.Module):
    """`like` is an empty tensor of the model's float dtype, which follows `.half()` and `.to(dtype)`."""

    like: Tensor

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("like", torch.empty(0, dtype=dtype, device=device), persistent=False)


class DequantizeActivation(GivesFloats):
    def __init__(self, input_grid: Grid, dtype: torch.dtype) -> None:
        super().__init__(dtype, input_grid.scale.device)
        self.input_grid = input_grid

    def forward(self, q: Tensor) -> Tensor:
        return self.input_grid.dequantize(q, self.like.dtype)


class Rescale(OnRuntime):
    """From one grid to another. With a narrowed output, it is a ReLU."""

    def __init__(self, input_grid: Grid, output_grid: Grid, runtime: Runtime) -> None:
        super().__init__()
        self.input_grid, self.output_grid, self.runtime = input_grid, output_grid, runtime

    def forward(self, q: Tensor) -> Tensor:
        return self.runtime.rescale(self, q)


class Add(OnRuntime):
    def __init__(self, input_grid: Grid, other_grid: Grid, output_grid: Grid, runtime: Runtime) -> None:
        super().__init__()
        self.input_grid, self.other_grid, self.output_grid = input_grid, other_grid, output_grid
        self.runtime = runtime

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.runtime.add(self, a, b)


class Table(OnRuntime):
    """Sigmoid or tanh. Entry `i` of `table` is the result for the `i`th least value of the input's dtype."""

    table: Tensor

    def __init__(self, function: str, input_grid: Grid, output_grid: Grid, runtime: Runtime) -> None:
        super().__init__()
        self.runtime = runtime
        self.function, self.input_grid, self.output_grid = function, input_grid, output_grid
        limits = torch.iinfo(input_grid.dtype)
        every = torch.arange(limits.min, limits.max + 1, device=input_grid.scale.device).to(input_grid.dtype)
        self.register_buffer("table", output_grid.quantize(self._in_float(input_grid.dequantize(every))))

    def _in_float(self, x: Tensor) -> Tensor:
        function: Callable[[Tensor], Tensor] = getattr(torch, self.function)
        return function(x)

    def forward(self, q: Tensor) -> Tensor:
        return self.runtime.table(self, q)

    def extra_repr(self) -> str:
        return self.function
