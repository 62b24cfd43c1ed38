"""What most runtimes do: form exact sums, and rescale them in the runtime's own arithmetic."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from qk._ops.functions import requant
from qk._ops.native import _C
from qk._ops.table import OPS
from qk.deploy.runtimes.fma import fma

if TYPE_CHECKING:
    from qk.deploy import Add, AveragePool, Grid, IntegerLayer, Mean, QuantizeActivation, Rescale, Table


@dataclass(frozen=True)
class Runtime:
    """One method for each integer op that computes, given the op and its integer inputs.

    Args:
        arithmetic: With `rounding`, as `qk.requant` takes them.
    """

    name: str
    arithmetic: str
    rounding: str

    output_dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.int8, torch.uint8, torch.int16)

    def __post_init__(self) -> None:
        """Asks the planner, and runs no op: the chosen back end may have no CPU kernels."""
        op, empty = OPS["requant.scalar"], _C.View(0, "int32", "cpu", -1, [0], [1])
        options = {"arithmetic": self.arithmetic, "rounding": self.rounding}
        try:
            op.make_job(op.bind((empty, 1.0, 0, 1.0, 0), options))
        except RuntimeError as error:
            raise ValueError(str(error).replace("qk.requant", type(self).__name__)) from None

    def requantize(
        self, sums: Tensor, step: Tensor, grid: Grid, count: Tensor | int = 1, **options: Any
    ) -> Tensor:
        """`sums * step / count` on the grid. The options are `qk.requant`'s.

        A spec's default rounding leaves the choice to the runtime. Any other is the user's own choice.
        """
        rounding = grid.rounding if grid.has_own_rounding else self.rounding
        bounds = {"dtype": grid.dtype, "quant_min": grid.quant_min, "quant_max": grid.quant_max}
        options = {"arithmetic": self.arithmetic, "rounding": rounding, **bounds, **options}
        return requant(sums, step, None, grid.scale.double() * count, grid.zero_point, **options)

    def quantize(self, op: QuantizeActivation, x: Tensor) -> Tensor:
        return op.output_grid.quantize(x)

    def layer(self, op: IntegerLayer, q: Tensor) -> Tensor:
        sums = op.accumulate(q)
        if op.output_grid is None:
            return sums + op.bias.reshape(-1, *[1] * (op.weight.dim() - 2))
        return self.requantize(sums, op.accumulator_scale, op.output_grid, bias=op.bias, axis=op.channel_axis)

    def rescale(self, op: Rescale, q: Tensor) -> Tensor:
        return self.requantize(q, op.input_grid.scale, op.output_grid, bias=-op.input_grid.zero_point)

    def add(self, op: Add, a: Tensor, b: Tensor) -> Tensor:
        """As onnxruntime's QLinearAdd on AVX2, in float32 with fused multiply-adds."""
        first, second, result = grids = op.input_grid, op.other_grid, op.output_grid
        if result.has_own_rounding:
            return result.quantize(first.dequantize(a) + second.dequantize(b))
        za, zb, zc = (grid.zero_point.float() + grid._unsigned_offset for grid in grids)
        a, b = a.float() + first._unsigned_offset, b.float() + second._unsigned_offset
        ra, rb = first.scale / result.scale, second.scale / result.scale
        return result._round_unsigned(fma(a, ra, fma(b, rb, zc - fma(ra, za, rb * zb))))

    def table(self, op: Table, q: Tensor) -> Tensor:
        return op.table[q.long() - torch.iinfo(op.input_grid.dtype).min]

    def mean(self, op: Mean, q: Tensor) -> Tensor:
        count = math.prod([q.shape[dim] for dim in op.dims])
        op._check_count(count)
        sums = (q.int() - op.input_grid.zero_point).sum(op.dims, op.keepdim)
        return self.requantize(sums.int(), op.input_grid.scale, op.output_grid, count)

    def average_pool(self, op: AveragePool, q: Tensor) -> Tensor:
        sums, counts = op.window.sum(q.double() - op.input_grid.zero_point), op.window.counts(q)
        by_window = sums.flatten(-counts.dim()).int()
        average = self.requantize(by_window, op.input_grid.scale, op.output_grid, counts.flatten(), axis=-1)
        return average.reshape(sums.shape)
