"""LiteRT as it runs by default on x86-64: XNNPACK's kernels, and its own for what XNNPACK does not take."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from qk.deploy.runtimes.base import Runtime
from qk.deploy.runtimes.litert import LiteRT

if TYPE_CHECKING:
    from qk import deploy
    from qk.deploy.ops import Binary

_BUILT_IN = LiteRT("litert_reference", "fixed_double", "half_away")


def _within(ratios: Tensor, least: float, bound: float) -> Tensor:
    return ((least <= ratios.abs()) & (ratios.abs() < bound)).all()


def _is_8_bit(op: Any) -> bool:
    return bool(op.input_grid.dtype.itemsize == op.output_grid.dtype.itemsize == 1)


def _by_256ths(steps: Tensor, ratio: Tensor) -> Tensor:
    """XNNPACK's cheapest kernels round the ratio itself to 8 fraction bits."""
    return (steps * (256 * ratio).round().int() + 128) >> 8


class Xnnpack(Runtime):
    """XNNPACK takes 8-bit ops whose ratios of scales are within its bounds."""

    _QUANTIZE: ClassVar[dict[str, Any]] = {"divide": False}

    def layer(self, op: deploy.IntegerLayer, q: Tensor) -> Tensor:
        return _BUILT_IN.layer(op, q) if q.dtype == torch.int16 else super().layer(op, q)

    def rescale(self, op: deploy.Rescale, q: Tensor) -> Tensor:
        source, grid = op.input_grid, op.output_grid
        if grid.has_own_rounding:
            return super().rescale(op, q)
        ratio = source.scale / grid.scale
        own = grid._saturated(_by_256ths(source._steps(q), ratio))
        return own.where(_within(ratio, 2**-8, 2**7) & _is_8_bit(op), _BUILT_IN.rescale(op, q))

    def _sum(self, op: Binary, a: Tensor, b: Tensor, sign: int) -> Tensor:
        """Each input has a multiplier, the larger of 21 bits. The sum is rounded once, with ties upward."""
        built_in = _BUILT_IN._sum(op, a, b, sign)
        if not _is_8_bit(op):
            return built_in
        ratios = torch.stack([op.input_grid.scale, sign * op.other_grid.scale]) / op.output_grid.scale
        shift = 21 - torch.frexp(ratios.abs().max()).exponent.long()
        first, second = torch.ldexp(ratios, shift).round().long()
        total = op.input_grid._steps(a).long() * first + op.other_grid._steps(b).long() * second
        own = op.output_grid._saturated((total + (1 << (shift - 1))) >> shift)
        return own.where(_within(ratios, 2**-10, 2**8), built_in)

    def mul(self, op: deploy.Mul, a: Tensor, b: Tensor) -> Tensor:
        return super().mul(op, a, b) if _is_8_bit(op) else _BUILT_IN.mul(op, a, b)

    def activation(self, op: deploy.Table, q: Tensor) -> Tensor:
        built_in = _BUILT_IN.activation(op, q)
        if op.function != "leaky_relu" or not _is_8_bit(op) or op.output_grid.has_own_rounding:
            return built_in
        steps, ratio = op.input_grid._steps(q), op.input_grid.scale / op.output_grid.scale
        ratios = torch.stack([ratio * op.slope, ratio])
        own = op.output_grid._saturated(_by_256ths(steps, ratios[(steps >= 0).long()]))
        return own.where(_within(ratios, 2**-8, 2**7), built_in)

    def softmax(self, op: deploy.Softmax, q: Tensor) -> Tensor:
        """LiteRT's optimized kernel adds a row's exponentials one by one, in float32."""
        if not _is_8_bit(op):
            return _BUILT_IN.softmax(op, q)
        powers = ((q.int() - q.amax(-1, keepdim=True)) * op.input_grid.scale).double().exp().float()
        total = reduce(torch.add, powers.unbind(-1))
        return op.output_grid._saturated(
            (powers * (1 / (total * op.output_grid.scale)).unsqueeze(-1)).round()
        )

    def _mean_of(self, op: deploy.Mean, sums: Tensor, count: int) -> Tensor:
        if op.output_grid.has_own_rounding:
            return super()._mean_of(op, sums, count)
        if not _is_8_bit(op):
            return _BUILT_IN._mean_of(op, sums, count)
        ratio = op.input_grid.scale / op.output_grid.scale
        # It scales the sum of the codes themselves, and rounds only once both zero points are applied.
        ratio, excess = ratio * (ratio.new_ones(()) / count), op.input_grid.zero_point * count
        zero_point = op.output_grid.zero_point
        codes = ((sums + excess) * ratio + (zero_point - excess * ratio)).round()
        return op.output_grid._saturated(codes - zero_point)

    def average_pool(self, op: deploy.AveragePool, q: Tensor) -> Tensor:
        return (
            super().average_pool(op, q) if op.output_grid.has_own_rounding else _BUILT_IN.average_pool(op, q)
        )

    def resize(self, op: deploy.Resize, q: Tensor, size: Sequence[int]) -> Tensor:
        return super().resize(op, q, size) if _is_8_bit(op) else _BUILT_IN.resize(op, q, size)
