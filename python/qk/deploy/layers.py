"""Convolution and linear layers whose weights are integers."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from qk._formats import AffineFormat
from qk._ops.functions import quantize_multiplier
from qk.deploy.grid import INT32, Grid
from qk.deploy.ops import GivesFloats, OnRuntime
from qk.deploy.packed import PackedGrid
from qk.deploy.runtimes import Runtime
from qk.quantization._bias import accumulator_scale, bias_in_steps
from qk.quantization._graph.layer import Layer


class IntegerLayer(OnRuntime):
    """An exact int32 accumulation, then `requant` with the bias.

    With no `output_grid` it returns the accumulators plus the bias, which lie on `accumulator_grid()`.
    """

    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        op: Layer,
        weight: Tensor,
        bias: Tensor | None,
        input_grid: Grid,
        weight_grid: Grid,
        output_grid: Grid | None,
        runtime: Runtime,
    ) -> None:
        super().__init__()
        self.op, self.runtime = op, runtime
        self.input_grid, self.weight_grid, self.output_grid = input_grid, weight_grid, output_grid
        self.channel_axis = 1 - weight.dim()  # from the end, since the batch is optional
        self.register_buffer("weight", weight_grid.quantize(weight.detach()).contiguous())

        steps = bias_in_steps(weight.new_zeros(len(weight)) if bias is None else bias, self.accumulator_scale)
        self._check_fits(steps)
        self.register_buffer("bias", steps.to(torch.int32))

    @property
    def accumulator_scale(self) -> Tensor:
        """What one step of each channel's accumulator and bias stands for, in float64."""
        return accumulator_scale(self.input_grid.scale, self.weight_grid.scale).expand(len(self.weight))

    @property
    def multiplier(self) -> Tensor | None:
        """For each channel, `multiplier / 2**shift` is the accumulator's scale over the output's."""
        return self._fixed_point(0)

    @property
    def shift(self) -> Tensor | None:
        return self._fixed_point(1)

    def accumulator_grid(self) -> Grid:
        format = AffineFormat.of(torch.int32, axis=self.channel_axis, divide=True)
        return Grid(self.accumulator_scale, torch.zeros_like(self.bias), format)

    def accumulate(self, q: Tensor) -> Tensor:
        """The sums of products of the input and the weight, each less its zero point, without the bias."""
        # float64 holds any int32 with 22 bits to spare, so rounding undoes the error of a Winograd or FFT
        # algorithm. Nor do autocast, TF32 and the matmul precision touch it. Once the zero point is taken
        # away, padding with 0 is padding with the zero point.
        sums = self.op.compute(q.double() - self.input_grid.zero_point, self._centered_weight(), None)
        return sums.round().to(torch.int32)

    def forward(self, q: Tensor) -> Tensor:
        return self.runtime.layer(self, q)

    def extra_repr(self) -> str:
        return f"weight={tuple(self.weight.shape)}, target={self.target}"

    def _centered_weight(self) -> Tensor:
        return self.weight.double() - self.weight_grid.zero_point.reshape(-1, *[1] * (self.weight.dim() - 1))

    def _fixed_point(self, part: int) -> Tensor | None:
        if self.output_grid is None:
            return None
        ratios = self.accumulator_scale / self.output_grid.scale.double()
        return self.bias.new_tensor([quantize_multiplier(ratio)[part] for ratio in ratios.tolist()])

    def _check_fits(self, bias: Tensor) -> None:
        """No input may overflow a channel's sum, whether the device adds the bias first or last."""
        weight = self._centered_weight().flatten(1)
        positive, negative = weight.clamp(min=0).sum(1), weight.clamp(max=0).sum(1)
        grid = self.input_grid
        low, high = grid.quant_min - int(grid.zero_point), grid.quant_max - int(grid.zero_point)
        least = positive * low + negative * high + bias.clamp(max=0)
        greatest = positive * high + negative * low + bias.clamp(min=0)

        small_scale = (
            "Widen the weight's range (float_range), quantize it per tensor, or leave the layer float."
        )
        fewer_bits = "Give the layer's input or weight fewer bits, or leave it float."
        for what, values, advice in (
            ("bias is", bias, small_scale),
            ("accumulator can reach", least, fewer_bits),
            ("accumulator can reach", greatest, fewer_bits),
        ):
            outside = ~((values >= INT32.min) & (values <= INT32.max))
            if outside.any():
                channel = int(outside.nonzero()[0])
                raise ValueError(
                    f"{self.op.name}: channel {channel}'s {what} {float(values[channel]):,.0f} steps of "
                    f"{float(self.accumulator_scale[channel]):.3g}, which does not fit int32. {advice}"
                )


class StoredWeight(GivesFloats):
    """A weight that is kept as codes, and dequantized at each call."""

    weight: Tensor

    def __init__(self, weight: Tensor, weight_grid: Grid | PackedGrid) -> None:
        super().__init__(weight.dtype, weight.device)
        self.weight_grid = weight_grid
        self.register_buffer("weight", weight_grid.quantize(weight.detach()))

    def forward(self) -> Tensor:
        return self.weight_grid.dequantize(self.weight, self.like.dtype)


class FloatLayer(nn.Module):
    """A layer that multiplies floats. Given a `weight_grid`, it still keeps its weight as codes."""

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self, op: Layer, weight: Tensor, bias: Tensor | None, weight_grid: Grid | PackedGrid | None
    ) -> None:
        super().__init__()
        self.op, self.weight_grid = op, weight_grid
        weight = weight.detach()
        self.register_buffer(
            "weight", weight.clone() if weight_grid is None else weight_grid.quantize(weight)
        )
        self.register_buffer("bias", None if bias is None else bias.detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        grid = self.weight_grid
        return self.op.compute(
            x, self.weight if grid is None else grid.dequantize(self.weight, x.dtype), self.bias
        )

    def extra_repr(self) -> str:
        return f"weight={tuple(self.weight.shape)}"
