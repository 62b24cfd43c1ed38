"""What most runtimes do: form exact sums, and rescale them in the runtime's own arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from qk._ops.functions import quant, requant
from qk._ops.native import _C
from qk._ops.table import OPS
from qk.deploy.runtimes.bilinear import interpolate, taps_of
from qk.deploy.runtimes.fma import fma

if TYPE_CHECKING:
    from qk import deploy
    from qk.deploy import Grid
    from qk.deploy.ops import Binary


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
    _QUANTIZE: ClassVar[dict[str, Any]] = {}  # how it puts floats on a grid, where that is not as ONNX does

    def __post_init__(self) -> None:
        """Asks the planner, and runs no op: the chosen back end may have no CPU kernels."""
        op, empty = OPS["requant.scalar"], _C.View(0, "int32", "cpu", -1, [0], [1])
        options = {"arithmetic": self.arithmetic, "rounding": self.rounding}
        try:
            op.make_job(op.bind((empty, 1.0, 0, 1.0, 0), options))
        except RuntimeError as error:
            raise ValueError(str(error).replace("qk.requant", "Runtime")) from None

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

    def quantize(self, op: deploy.QuantizeActivation, x: Tensor) -> Tensor:
        grid = op.output_grid
        if grid.has_own_rounding or not grid._format.divide:
            return grid.quantize(x)
        options = grid._format._replace(**self._QUANTIZE).options
        return quant(x, grid.scale, grid.zero_point, dtype=grid.dtype, **options)

    def layer(self, op: deploy.IntegerLayer, q: Tensor) -> Tensor:
        sums, grid = op.accumulate(q), op.output_grid
        if grid is not None and sums.dtype == torch.int32:
            return self.requantize(sums, self._step_of(op), grid, bias=op.bias, axis=op.channel_axis)
        sums = sums + op._along_channels(op.bias)
        return sums if grid is None else self._requantize_int64(sums, op, grid)

    def _step_of(self, op: deploy.IntegerLayer) -> Tensor:
        return op.accumulator_scale

    def _requantize_int64(self, sums: Tensor, op: deploy.IntegerLayer, grid: Grid) -> Tensor:
        """A sum that fits int32 is rescaled as any other, and a larger one in float64."""
        narrow = self.requantize(sums.int(), op.accumulator_scale, grid, axis=op.channel_axis)
        wide = (sums * op._along_channels(op.accumulator_scale / grid.scale)).round()
        return narrow.where(sums == sums.int(), grid._saturated(wide))

    def rescale(self, op: deploy.Rescale, q: Tensor) -> Tensor:
        return self.requantize(q, op.input_grid.scale, op.output_grid, bias=-op.input_grid.zero_point)

    def add(self, op: deploy.Add, a: Tensor, b: Tensor) -> Tensor:
        return self._add_or_sub(op, a, b, 1)

    def sub(self, op: deploy.Sub, a: Tensor, b: Tensor) -> Tensor:
        return self._add_or_sub(op, a, b, -1)

    def _add_or_sub(self, op: Binary, a: Tensor, b: Tensor, sign: int) -> Tensor:
        if op.output_grid.has_own_rounding:
            return op.output_grid.quantize(op.input_grid.dequantize(a) + sign * op.other_grid.dequantize(b))
        return self._sum(op, a, b, sign)

    def _sum(self, op: Binary, a: Tensor, b: Tensor, sign: int) -> Tensor:
        """As onnxruntime's QLinearAdd on AVX2, in float32 with fused multiply-adds."""
        first, second, result = grids = op.input_grid, op.other_grid, op.output_grid
        za, zb, zc = (grid.zero_point.float() + grid._unsigned_offset for grid in grids)
        a, b = a.float() + first._unsigned_offset, b.float() + second._unsigned_offset
        if sign < 0:  # flipping a code's bits, and its zero point's, negates its value
            ones = 255 if second.dtype.itemsize == 1 else -1
            b, zb = ones - b, ones - zb
        ra, rb = first.scale / result.scale, second.scale / result.scale
        return result._round_unsigned(fma(a, ra, fma(b, rb, zc - fma(ra, za, rb * zb))))

    def mul(self, op: deploy.Mul, a: Tensor, b: Tensor) -> Tensor:
        products = op.input_grid._steps(a) * op.other_grid._steps(b)
        return self.requantize(products, op.input_grid.scale.double() * op.other_grid.scale, op.output_grid)

    def activation(self, op: deploy.Table, q: Tensor) -> Tensor:
        """Fills the op's table, and so runs only once."""
        return op.output_grid.quantize(op._in_float(op.input_grid.dequantize(q)))

    def table(self, op: deploy.Table, q: Tensor) -> Tensor:
        return op.table[q.long() - torch.iinfo(op.input_grid.dtype).min]

    def softmax(self, op: deploy.Softmax, q: Tensor) -> Tensor:
        """Along the last dimension."""
        return op.output_grid.quantize(op.input_grid.dequantize(q).softmax(-1))

    def mean(self, op: deploy.Mean, q: Tensor) -> Tensor:
        count = math.prod([q.shape[dim] for dim in op.dims])
        op._check_count(count)
        return self._mean_of(op, op.input_grid._steps(q).sum(op.dims, op.keepdim).int(), count)

    def _mean_of(self, op: deploy.Mean, sums: Tensor, count: int) -> Tensor:
        return self.requantize(sums, op.input_grid.scale, op.output_grid, count)

    def average_pool(self, op: deploy.AveragePool, q: Tensor) -> Tensor:
        sums, counts = op.window.sum(q.double() - op.input_grid.zero_point), op.window.counts(q)
        by_window = sums.flatten(-counts.dim()).int()
        average = self.requantize(by_window, op.input_grid.scale, op.output_grid, counts.flatten(), axis=-1)
        return average.reshape(sums.shape)

    def resize(self, op: deploy.Resize, q: Tensor, size: Sequence[int]) -> Tensor:
        """With weights of 11 bits along each dimension, and ties upward."""
        taps = [
            taps_of(old, new, op.align_corners, q.device) for old, new in zip(q.shape[-2:], size, strict=True)
        ]
        lowest = torch.iinfo(q.dtype).min  # from it, the sums are positive, and ONNX's division floors them
        sums = interpolate(q.long() - lowest, taps, 2**11)
        return (torch.div(sums + 2**21, 2**22, rounding_mode="trunc") + lowest).to(q.dtype)
