"""TFLite Micro's reference kernels, which CMSIS-NN's match. LiteRT's own are built on the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from qk._ops.functions import requant
from qk.deploy.runtimes import litert_int8, litert_int16
from qk.deploy.runtimes.base import Runtime
from qk.deploy.runtimes.bilinear import interpolate, taps_in_10_bits
from qk.deploy.runtimes.fixed_point import bit_length, multiplier_of, scaled, shift_right

if TYPE_CHECKING:
    from qk import deploy
    from qk.deploy import Grid
    from qk.deploy.ops import Binary


def _kernel_for(op: deploy.Table | deploy.Softmax, function: str) -> Any:
    """By the dtypes alone: with these, placement has given a sigmoid, tanh or softmax its fixed scale."""
    grid = op.output_grid
    kernels = {torch.int8: litert_int8, torch.int16: litert_int16}.get(grid.dtype)
    return (
        None
        if grid.has_own_rounding or op.input_grid.dtype != grid.dtype
        else getattr(kernels, function, None)
    )


class TFLiteMicro(Runtime):
    """An op on grids that the runtime would refuse is computed as by any other `Runtime`."""

    _QUANTIZE: ClassVar[dict[str, Any]] = {"rounding": "half_away"}

    def _requantize_int64(self, sums: Tensor, op: deploy.IntegerLayer, grid: Grid) -> Tensor:
        """The multiplier is cut to 16 bits, so that its product with a 48-bit sum fits."""
        if grid.has_own_rounding:
            return super()._requantize_int64(sums, op, grid)
        multiplier, exponent = multiplier_of(op._along_channels(self._step_of(op) / grid.scale))
        product = sums * ((multiplier + 2**15) >> 16).clamp(max=2**15 - 1)
        return grid._saturated(((product >> (14 - exponent)) + 1) >> 1)

    def _step_of(self, op: deploy.IntegerLayer) -> Tensor:
        """A linear layer with one output has one scale, and its kernel then forms the product in float32."""
        is_single = op.op.kind == "linear" and len(op.weight) == 1
        return op.accumulator_scale.float().double() if is_single else op.accumulator_scale

    def _sum(self, op: Binary, a: Tensor, b: Tensor, sign: int) -> Tensor:
        """Both inputs are shifted up, and brought to twice the coarser one's scale."""
        room = 15 if torch.int16 in (a.dtype, b.dtype) else 20
        common = 2 * torch.maximum(op.input_grid.scale, op.other_grid.scale).double()
        options: Any = {"dtype": torch.int32, "arithmetic": self.arithmetic, "rounding": self.rounding}
        a, b = (
            requant(grid._steps(q) << room, grid.scale, None, common, None, **options)
            for q, grid in ((a, op.input_grid), (b, op.other_grid))
        )
        return self.requantize(a + sign * b, common / 2**room, op.output_grid)

    def activation(self, op: deploy.Table, q: Tensor) -> Tensor:
        if (kernel := _kernel_for(op, op.function)) is None:
            return super().activation(op, q)
        return op.output_grid._saturated(kernel(op, op.input_grid._steps(q).long()))

    def softmax(self, op: deploy.Softmax, q: Tensor) -> Tensor:
        if (kernel := _kernel_for(op, "softmax")) is None:
            return super().softmax(op, q)
        return op.output_grid._saturated(kernel(op, q.long() - q.amax(-1, keepdim=True)))

    def _mean_of(self, op: deploy.Mean, sums: Tensor, count: int) -> Tensor:
        """The multiplier is divided by the count, after a shift that keeps most of its bits."""
        if op.output_grid.has_own_rounding:
            return super()._mean_of(op, sums, count)
        multiplier, exponent = multiplier_of(op.input_grid.scale.double() / op.output_grid.scale)
        shift = (bit_length(torch.full_like(exponent, count)) - 1).minimum(31 + exponent)
        return op.output_grid._saturated(
            scaled(sums.long(), (multiplier << shift) // count, exponent - shift)
        )

    def average_pool(self, op: deploy.AveragePool, q: Tensor) -> Tensor:
        """It averages the codes themselves, so ties go away from the code 0, and not from the zero point."""
        grid, counts = op.output_grid, op.window.counts(q)
        if grid.has_own_rounding:
            return super().average_pool(op, q)
        sums = op.window.sum(q.double() - op.input_grid.zero_point) + counts * op.input_grid.zero_point
        codes = sums.sign() * ((sums.abs() + counts // 2) // counts)
        on_one_grid = (grid.scale == op.input_grid.scale) & (grid.zero_point == op.input_grid.zero_point)
        return grid._saturated(codes - grid.zero_point).where(on_one_grid, super().average_pool(op, q))

    def resize(self, op: deploy.Resize, q: Tensor, size: Sequence[int]) -> Tensor:
        sizes = zip(q.shape[-2:], size, strict=True)
        taps = [taps_in_10_bits(old, new, op.align_corners, q.device) for old, new in sizes]
        return shift_right(interpolate(q.long(), taps, 2**10), 20).to(q.dtype)
