"""The ways on and off a grid, and the integer ops that work element by element."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from qk.quantization._integer.fma import fma
from qk.quantization._integer.grid import Grid


class Quantize(nn.Module):
    def __init__(self, output_grid: Grid) -> None:
        super().__init__()
        self.output_grid = output_grid

    def forward(self, x: Tensor) -> Tensor:
        return self.output_grid.quantize(x)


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


class Dequantize(GivesFloats):
    def __init__(self, input_grid: Grid, dtype: torch.dtype) -> None:
        super().__init__(dtype, input_grid.scale.device)
        self.input_grid = input_grid

    def forward(self, q: Tensor) -> Tensor:
        return self.input_grid.dequantize(q, self.like.dtype)


class Requantize(nn.Module):
    """From one grid to another. With a narrowed output, it is a ReLU."""

    def __init__(self, input_grid: Grid, output_grid: Grid, target: str) -> None:
        super().__init__()
        self.input_grid, self.output_grid, self.target = input_grid, output_grid, target

    def forward(self, q: Tensor) -> Tensor:
        # onnxruntime has no kernel for this, and runs DequantizeLinear and then QuantizeLinear.
        options = {"arithmetic": "qdq"} if self.target == "onnxruntime" else {"target": self.target}
        grid = self.input_grid
        return self.output_grid.rescale(q, grid.scale, 1, bias=-grid.zero_point, **options)


class Add(nn.Module):
    """The sum as onnxruntime's QLinearAdd forms it on AVX2, in float32 with fused multiply-adds."""

    def __init__(self, input_grid: Grid, other_grid: Grid, output_grid: Grid) -> None:
        super().__init__()
        self.input_grid, self.other_grid, self.output_grid = input_grid, other_grid, output_grid

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        grids = self.input_grid, self.other_grid, self.output_grid
        za, zb, zc = (grid.zero_point.float() + grid.unsigned_offset for grid in grids)
        a, b = a.float() + self.input_grid.unsigned_offset, b.float() + self.other_grid.unsigned_offset
        ra, rb = (grid.scale / self.output_grid.scale for grid in grids[:2])
        return self.output_grid.round_unsigned(fma(a, ra, fma(b, rb, zc - fma(ra, za, rb * zb))))


class Table(nn.Module):
    """Sigmoid or tanh. Entry `i` of `table` is the result for the `i`th least value of the input's dtype."""

    table: Tensor

    def __init__(self, function: str, input_grid: Grid, output_grid: Grid) -> None:
        super().__init__()
        self.function, self.input_grid, self.output_grid = function, input_grid, output_grid
        limits = torch.iinfo(input_grid.dtype)
        every = torch.arange(limits.min, limits.max + 1, device=input_grid.scale.device).to(input_grid.dtype)
        self.register_buffer("table", output_grid.quantize(self.in_float(input_grid.dequantize(every))))

    def in_float(self, x: Tensor) -> Tensor:
        function: Callable[[Tensor], Tensor] = getattr(torch, self.function)
        return function(x)

    def forward(self, q: Tensor) -> Tensor:
        return self.table[q.long() - torch.iinfo(self.input_grid.dtype).min]

    def extra_repr(self) -> str:
        return self.function
