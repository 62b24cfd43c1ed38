"""Convolution and linear layers whose weights are integers."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from qk._formats import AffineFormat
from qk._ops.functions import quantize_multiplier
from qk.deploy.grid import Grid
from qk.deploy.ops import GivesFloats, OnRuntime
from qk.deploy.packed import PackedGrid
from qk.deploy.runtimes import Runtime
from qk.quantization._bias import accumulator_scale, bias_in_steps
from qk.quantization._graph.layer import Layer


class IntegerLayer(OnRuntime):
    """An exact accumulation, then `requant` with the bias. Both are int32, or int64 for an int16 input.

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

        # The runtimes multiply a 64-bit sum by a 16-bit multiplier, so it may have 48 bits.
        dtype, limit = (torch.int64, 2**47) if input_grid.dtype == torch.int16 else (torch.int32, 2**31)
        bias = weight.new_zeros(len(self._by_output(weight))) if bias is None else bias
        if weight_grid.axis is not None and (too_large := self._reach(bias) >= limit).any():
            # A channel whose weights are tiny beside its bias loses nothing by a wider scale.
            wide = bias.detach().abs().double() / input_grid.scale / (limit // 2)
            wide = wide.where(too_large, 0).view(
                op.options.get("groups", 1) if self._is_transposed else 1, -1
            )
            weight_grid.scale.clamp_(min=wide.amax(0).float())
            self.weight.copy_(weight_grid.quantize(weight.detach()))
        self._check_fits(bias, limit)
        self.register_buffer("bias", bias_in_steps(bias, self.accumulator_scale).to(dtype))

    @property
    def accumulator_scale(self) -> Tensor:
        """What one step of each channel's accumulator and bias stands for, in float64."""
        steps = accumulator_scale(self.input_grid.scale, self.weight_grid.scale)
        return steps.repeat(len(self._by_output(self.weight)) // len(steps))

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
        # float64 holds any sum with bits to spare, so rounding undoes the error of a Winograd or FFT
        # algorithm. Nor do autocast, TF32 and the matmul precision touch it. Once the zero point is taken
        # away, padding with 0 is padding with the zero point.
        sums = self.op.compute(q.double() - self.input_grid.zero_point, self._centered_weight(), None)
        return sums.round().to(self.bias.dtype)

    def forward(self, q: Tensor) -> Tensor:
        return self.runtime.layer(self, q)

    def extra_repr(self) -> str:
        return f"weight={tuple(self.weight.shape)}, target={self.target}"

    def _centered_weight(self) -> Tensor:
        shape = -1, *[1] * (self.weight.dim() - 1 - self._is_transposed)
        return self.weight.double() - self.weight_grid.zero_point.reshape(shape)

    @property
    def _is_transposed(self) -> bool:
        return self.op.kind == "conv_transpose"

    def _by_output(self, weight: Tensor) -> Tensor:
        """With the output channels first, as a convolution has them."""
        if not self._is_transposed:
            return weight
        return torch.unflatten(weight, 0, (self.op.options["groups"], -1)).transpose(1, 2).flatten(0, 1)

    def _along_channels(self, values: Tensor) -> Tensor:
        return values.reshape(-1, *[1] * (self.weight.dim() - 2))

    def _fixed_point(self, part: int) -> Tensor | None:
        if self.output_grid is None:
            return None
        ratios = self.accumulator_scale / self.output_grid.scale.double()
        return self.bias.new_tensor([quantize_multiplier(ratio)[part] for ratio in ratios.tolist()]).int()

    def _reach(self, bias: Tensor) -> Tensor:
        """The greatest magnitude of each channel's sum, whether the device adds the bias first or last."""
        weight, grid = self._by_output(self._centered_weight()).flatten(1), self.input_grid
        positive, negative = weight.clamp(min=0).sum(1), weight.clamp(max=0).sum(1)
        low, high = grid.quant_min - int(grid.zero_point), grid.quant_max - int(grid.zero_point)
        steps = bias_in_steps(bias, self.accumulator_scale)
        least = positive * low + negative * high + steps.clamp(max=0)
        return torch.maximum(-1 - least, positive * high + negative * low + steps.clamp(min=0))

    def _check_fits(self, bias: Tensor, limit: int) -> None:
        steps = bias_in_steps(bias, self.accumulator_scale)
        for what, values, advice in (
            ("bias is", torch.maximum(steps, -1 - steps), "Quantize its weight per channel"),
            ("accumulator can reach", self._reach(bias), "Give its input or weight fewer bits"),
        ):
            if (outside := ~(values < limit)).any():
                channel = int(outside.nonzero()[0])
                raise ValueError(
                    f"{self.op.name}: channel {channel}'s {what} {float(values[channel]):,.0f} steps of "
                    f"{float(self.accumulator_scale[channel]):.3g}, which does not fit "
                    f"int{limit.bit_length()}. {advice}, or leave it float."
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
