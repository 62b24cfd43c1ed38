"""onnxruntime's CPU kernels, on x86-64."""

from __future__ import annotations

import math
from functools import reduce
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from qk.deploy.runtimes.base import Runtime
from qk.deploy.runtimes.fma import fma

if TYPE_CHECKING:
    from qk.deploy import AveragePool, Mul, Rescale, Softmax, Table

# Its sigmoid is 1/2 + x P(x^2) / Q(x^2) for |x| <= 18. These are the coefficients, the highest first.
_P = (
    4.37031012579801e-11,
    1.15627324459942e-07,
    6.08574864600143e-05,
    8.51377133304701e-03,
    2.48287947061529e-01,
)
_Q: tuple[float, ...] = (
    6.10247389755681e-13,
    5.76102136993427e-09,
    6.29106785017040e-06,
    1.70198817374094e-03,
)
_Q += (1.16817656904453e-01, 9.93151921023180e-01)


def _sigmoid(x: Tensor) -> Tensor:
    def horner(coefficients: tuple[float, ...]) -> Tensor:
        return reduce(lambda total, next_: fma(total, square, next_), x.new_tensor(coefficients).unbind())

    x = x.clamp(-18, 18)
    square = x * x
    return x * horner(_P) / horner(_Q) + 0.5


class OnnxRuntime(Runtime):
    def rescale(self, op: Rescale, q: Tensor) -> Tensor:
        """It has no kernel for this, and runs DequantizeLinear and then QuantizeLinear."""
        grid = op.input_grid
        return self.requantize(q, grid.scale, op.output_grid, bias=-grid.zero_point, arithmetic="qdq")

    def mul(self, op: Mul, a: Tensor, b: Tensor) -> Tensor:
        first, second, grid = op.input_grid, op.other_grid, op.output_grid
        if grid.has_own_rounding:
            return super().mul(op, a, b)
        products, ratio = (
            (first._steps(a) * second._steps(b)).float(),
            first.scale * second.scale / grid.scale,
        )
        return grid._round_unsigned(fma(products, ratio, (grid.zero_point + grid._unsigned_offset).float()))

    def activation(self, op: Table, q: Tensor) -> Tensor:
        """It has no integer tanh, so the file has that as 2 * sigmoid(2x) - 1."""
        x, grid = op.input_grid.dequantize(q), op.output_grid
        if not op._is_a_sigmoid():
            return super().activation(op, q)
        return (
            grid.quantize(_sigmoid(x))
            if op.function == "sigmoid"
            else op._sigmoid_grid().quantize(_sigmoid(2 * x))
        )

    def softmax(self, op: Softmax, q: Tensor) -> Tensor:
        """Its table of exponentials is scaled to nearly fill float32, and a row is added one by one."""
        grid, scale = op.output_grid, op.input_grid.scale.double()
        if q.dtype == torch.int16 or grid.has_own_rounding:
            return super().softmax(op, q)
        room = math.log(torch.tensor(torch.finfo(torch.float32).max).div(q.shape[-1]).item()) - 5
        powers = (((q.int() - q.amax(-1, keepdim=True)) + room / scale) * scale).exp().float()
        total = reduce(torch.add, powers.unbind(-1)).unsqueeze(-1)
        return grid._saturated((powers * (1 / grid.scale).floor() / total).round())

    def average_pool(self, op: AveragePool, q: Tensor) -> Tensor:
        """A quarter of the 2x2 averages are ties, and QLinearAveragePool's float32 errors decide them."""
        window, grid = op.window, op.output_grid
        is_global = tuple(q.shape[-len(window.size) :]) == window.size and not any(window.padding)
        if is_global or grid.has_own_rounding:
            return super().average_pool(op, q)
        average = window.sum(op.input_grid.dequantize(q)) / window.counts(q).float()
        return grid._round_unsigned(average / grid.scale + (grid.zero_point + grid._unsigned_offset))
