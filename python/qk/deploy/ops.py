"""The ways on and off a grid, and the integer ops that work element by element.

An op holds its grids and tensors. Its runtime does the arithmetic.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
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
        self._run_on(runtime_for(name))

    def _run_on(self, runtime: Runtime) -> None:
        self.runtime = runtime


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


class Binary(OnRuntime):
    """Its two inputs broadcast against each other."""

    def __init__(self, input_grid: Grid, other_grid: Grid, output_grid: Grid, runtime: Runtime) -> None:
        super().__init__()
        self.input_grid, self.other_grid, self.output_grid = input_grid, other_grid, output_grid
        self.runtime = runtime


class Add(Binary):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.runtime.add(self, a, b)


class Sub(Binary):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.runtime.sub(self, a, b)


class Mul(Binary):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.runtime.mul(self, a, b)


class Table(OnRuntime):
    """Sigmoid, tanh, hardswish, or leaky_relu with its `slope`.

    Entry `i` of `table` is the runtime's result for the `i`th least value of the input's dtype.
    """

    table: Tensor

    def __init__(
        self, function: str, input_grid: Grid, output_grid: Grid, runtime: Runtime, slope: float = 0
    ) -> None:
        super().__init__()
        self.function, self.input_grid, self.output_grid, self.slope = (
            function,
            input_grid,
            output_grid,
            slope,
        )
        self._run_on(runtime)

    def _run_on(self, runtime: Runtime) -> None:
        self.runtime, limits = runtime, torch.iinfo(self.input_grid.dtype)
        every = torch.arange(limits.min, limits.max + 1, device=self.input_grid.scale.device)
        self.register_buffer("table", runtime.activation(self, every.to(self.input_grid.dtype)))

    def _is_a_sigmoid(self) -> bool:
        """Of 8 bits, or a tanh that `_sigmoid_grid` makes one of."""
        is_narrow = self.input_grid.dtype.itemsize == self.output_grid.dtype.itemsize == 1
        middle = 128 - self.output_grid._unsigned_offset
        is_centred = self.function == "tanh" and self.output_grid._has_steps(2**-7, middle)
        return is_narrow and (self.function == "sigmoid" or is_centred)

    def _sigmoid_grid(self) -> Grid:
        """On it, sigmoid(2x) has the codes that tanh(x) has on the output's grid."""
        grid = self.output_grid
        return Grid(grid.scale / 2, grid.zero_point - 128, grid._format)

    def _in_float(self, x: Tensor) -> Tensor:
        y: Tensor = (
            F.leaky_relu(x, self.slope) if self.function == "leaky_relu" else getattr(F, self.function)(x)
        )
        return y

    def forward(self, q: Tensor) -> Tensor:
        return self.runtime.table(self, q)

    def extra_repr(self) -> str:
        return self.function


class Softmax(OnRuntime):
    def __init__(self, dim: int, input_grid: Grid, output_grid: Grid, runtime: Runtime) -> None:
        super().__init__()
        self.dim, self.input_grid, self.output_grid, self.runtime = dim, input_grid, output_grid, runtime

    def forward(self, q: Tensor) -> Tensor:
        return self.runtime.softmax(self, q.movedim(self.dim, -1)).movedim(-1, self.dim)
