"""What the integers of one tensor mean."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from qk._buffers import ExactBuffers
from qk._formats import AffineFormat
from qk._ops.functions import dequant, quant

INT32 = torch.iinfo(torch.int32)


def _from_format(field: str) -> Any:
    return property(lambda grid: getattr(grid._format, field))


class Grid(ExactBuffers):
    """An integer `q` of `dtype`, from `quant_min` to `quant_max`, stands for `(q - zero_point) * scale`."""

    scale: Tensor
    zero_point: Tensor
    bounds: Tensor

    quant_min: int = _from_format("quant_min")
    quant_max: int = _from_format("quant_max")
    axis: int | None = _from_format("axis")
    block_size: tuple[int, ...] | None = _from_format("block_size")
    per_tensor: bool = _from_format("per_tensor")
    rounding: str = _from_format("rounding")

    def __init__(self, scale: Tensor, zero_point: Tensor, format: AffineFormat) -> None:
        super().__init__()
        self._format = format
        shape = torch.Size() if format.per_tensor else scale.shape
        self.register_buffer("scale", scale.detach().to(torch.float32, copy=True).reshape(shape))
        self.register_buffer("zero_point", zero_point.detach().to(torch.int32, copy=True).reshape(shape))
        # The kernels take the bounds as numbers. They are state too, since a fused ReLU's follow the range.
        self.register_buffer("bounds", scale.new_tensor([self.quant_min, self.quant_max], dtype=self.dtype))

    @property
    def dtype(self) -> torch.dtype:
        return self._format.element.storage

    @property
    def has_own_rounding(self) -> bool:
        """Whether its spec chose a rounding mode, which then replaces the runtime's."""
        return self.rounding != "half_even"

    def quantize(self, x: Tensor) -> Tensor:
        return quant(x, self.scale, self.zero_point, dtype=self.dtype, **self._format.options)

    def dequantize(self, q: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        if q.dtype == torch.int64:  # the sums of a layer with an int16 input
            return (q.float() * self.scale.view(-1, *[1] * (-1 - (self.axis or -1)))).to(dtype)
        return dequant(
            q, self.scale, self.zero_point, dtype=dtype, axis=self.axis, block_size=self.block_size
        )

    def extra_repr(self) -> str:
        if self.per_tensor and not self.scale.is_meta:
            parameters = f"scale={float(self.scale):.6g}, zero_point={int(self.zero_point)}"
        else:
            parameters = f"axis={self.axis}, block_size={self.block_size}"
        rounding = f", rounding={self.rounding}" if self.has_own_rounding else ""
        return f"{self.dtype}, [{self.quant_min}, {self.quant_max}], {parameters}{rounding}"

    def _nearest(self, x: Tensor) -> Tensor:
        """The codes of values that lie on the grid. Rounding down would lose a step to float32's errors."""
        options = self._format._replace(rounding="half_even").options
        return quant(x, self.scale, self.zero_point, dtype=self.dtype, **options)

    def _narrowed(self, low: float, high: float) -> Grid:
        """The same steps, ending at those that `low` and `high` round to. That is how a ReLU is fused."""
        quant_min, quant_max = self.quantize(self.scale.new_tensor([low, high])).tolist()
        return Grid(
            self.scale, self.zero_point, self._format._replace(quant_min=quant_min, quant_max=quant_max)
        )

    def _rescaled(self, factor: float) -> Grid:
        """The same codes, standing for values that many times as large."""
        return Grid(self.scale * factor, self.zero_point, self._format)

    def _saturated(self, steps: Tensor) -> Tensor:
        """The codes of whole numbers of steps from 0."""
        return (steps + self.zero_point).clamp(self.quant_min, self.quant_max).to(self.dtype)

    def _steps(self, q: Tensor) -> Tensor:
        return q.int() - self.zero_point

    def _has_steps(self, scale: float, zero_point: int) -> bool:
        return (float(self.scale), int(self.zero_point)) == (scale, zero_point)

    def _has_steps_of(self, other: Grid) -> bool:
        return self.dtype == other.dtype and self._has_steps(float(other.scale), int(other.zero_point))

    @property
    def _unsigned_offset(self) -> int:
        """What turns int8 into uint8, the type in which onnxruntime's x86 kernels take activations."""
        return 128 if self.dtype == torch.int8 else 0

    def _round_unsigned(self, steps: Tensor) -> Tensor:
        """Rounds and saturates a float that already includes the zero point and `_unsigned_offset`."""
        one, offset = torch.ones_like(self.scale), torch.full_like(self.zero_point, -self._unsigned_offset)
        return quant(steps, one, offset, dtype=self.dtype, quant_min=self.quant_min, quant_max=self.quant_max)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        quant_min, quant_max = self.bounds.tolist()
        self._format = self._format._replace(quant_min=quant_min, quant_max=quant_max)
