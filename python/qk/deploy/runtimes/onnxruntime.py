"""onnxruntime's CPU kernels, on x86-64."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from qk.deploy.runtimes.base import Runtime

if TYPE_CHECKING:
    from qk.deploy import AveragePool, Rescale


class OnnxRuntime(Runtime):
    def rescale(self, op: Rescale, q: Tensor) -> Tensor:
        """It has no kernel for this, and runs DequantizeLinear and then QuantizeLinear."""
        grid = op.input_grid
        return self.requantize(q, grid.scale, op.output_grid, bias=-grid.zero_point, arithmetic="qdq")

    def average_pool(self, op: AveragePool, q: Tensor) -> Tensor:
        """A quarter of the 2x2 averages are ties, and QLinearAveragePool's float32 errors decide them."""
        window, grid = op.window, op.output_grid
        is_global = tuple(q.shape[-len(window.size) :]) == window.size and not any(window.padding)
        if is_global or grid.has_own_rounding:
            return super().average_pool(op, q)
        average = window.sum(op.input_grid.dequantize(q)) / window.counts(q).float()
        return grid._round_unsigned(average / grid.scale + (grid.zero_point + grid._unsigned_offset))
