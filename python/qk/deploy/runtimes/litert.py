"""LiteRT's reference kernels, where they are not TFLite Micro's."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from qk.deploy.runtimes import litert_int16
from qk.deploy.runtimes.fixed_point import half_away
from qk.deploy.runtimes.tflite_micro import TFLiteMicro

if TYPE_CHECKING:
    from qk import deploy
    from qk.deploy import Grid


class LiteRT(TFLiteMicro):
    def layer(self, op: deploy.IntegerLayer, q: Tensor) -> Tensor:
        return TFLiteMicro.layer(
            replace(self, arithmetic="float64") if op.op.kind == "linear" else self, op, q
        )

    def _requantize_int64(self, sums: Tensor, op: deploy.IntegerLayer, grid: Grid) -> Tensor:
        if op.op.kind != "linear" or grid.has_own_rounding:
            return super()._requantize_int64(sums, op, grid)
        return grid._saturated(half_away(sums * (self._step_of(op) / grid.scale)))

    def softmax(self, op: deploy.Softmax, q: Tensor) -> Tensor:
        """The tables for int16 are made in float64."""
        if not q.dtype == op.output_grid.dtype == torch.int16 or op.output_grid.has_own_rounding:
            return super().softmax(op, q)
        return op.output_grid._saturated(
            litert_int16.softmax(op, q.long() - q.amax(-1, keepdim=True), torch.float64)
        )

    def activation(self, op: deploy.Table, q: Tensor) -> Tensor:
        """An 8-bit sigmoid or tanh is a table of floats, rounded."""
        grid = op.output_grid
        if (
            op.function not in ("sigmoid", "tanh")
            or not q.dtype == grid.dtype == torch.int8
            or grid.has_own_rounding
        ):
            return super().activation(op, q)
        x = op.input_grid.dequantize(q)
        y = 1 / (1 + (-x).double().exp().float()) if op.function == "sigmoid" else x.double().tanh().float()
        return grid._saturated(half_away(y * (1 / grid.scale)))
