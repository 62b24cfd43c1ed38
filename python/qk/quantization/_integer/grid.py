"""What the integers of one tensor mean."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qk._buffers import ExactBuffers
from qk._functional import dequant, quant, requant

INT32 = torch.iinfo(torch.int32)


class Grid(ExactBuffers):
    """An integer `q` of `dtype`, from `quant_min` to `quant_max`, stands for `(q - zero_point) * scale`."""

    scale: Tensor
    zero_point: Tensor
    bounds: Tensor

    def __init__(
        self,
        scale: Tensor,
        zero_point: Tensor,
        dtype: torch.dtype,
        bounds: tuple[int, int] | None = None,
        axis: int | None = None,
        block_size: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.dtype, self.axis, self.block_size = dtype, axis, block_size
        self.quant_min, self.quant_max = bounds or (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        shape = torch.Size() if self.per_tensor else scale.shape
        self.register_buffer("scale", scale.detach().to(torch.float32, copy=True).reshape(shape))
        self.register_buffer("zero_point", zero_point.detach().to(torch.int32, copy=True).reshape(shape))
        # The kernels take the bounds as numbers. They are state too, since a fused ReLU's follow the range.
        self.register_buffer("bounds", scale.new_tensor([self.quant_min, self.quant_max], dtype=dtype))

    @property
    def per_tensor(self) -> bool:
        return self.axis is None and self.block_size is None

    @property
    def unsigned_offset(self) -> int:
        """What turns int8 into uint8, the type in which onnxruntime's x86 kernels take activations."""
        return 128 if self.dtype == torch.int8 else 0

    def quantize(self, x: Tensor) -> Tensor:
        return quant(x, self.scale, self.zero_point, divide=True, **self._groups(), **self._range())

    def dequantize(self, q: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return dequant(q, self.scale, self.zero_point, dtype=dtype, **self._groups())

    def rescale(self, sums: Tensor, step: Tensor, divisor: Tensor | int = 1, **options: Any) -> Tensor:
        """`sums * step / divisor` on this grid. The options are `requant`'s."""
        scale = self.scale.double() * divisor
        return requant(sums, step, None, scale, self.zero_point, **options, **self._range())

    def round_unsigned(self, steps: Tensor) -> Tensor:
        """Rounds and saturates a float that already includes the zero point and `unsigned_offset`."""
        one, offset = torch.ones_like(self.scale), torch.full_like(self.zero_point, -self.unsigned_offset)
        return quant(steps, one, offset, **self._range())

    def reach(self) -> tuple[int, int]:
        """The least and the greatest `q - zero_point`."""
        return self.quant_min - int(self.zero_point), self.quant_max - int(self.zero_point)

    def narrowed(self, low: float, high: float) -> Grid:
        """The same steps, ending at those nearest to `low` and `high`. That is how a ReLU is fused."""
        quant_min, quant_max = self.quantize(self.scale.new_tensor([low, high])).tolist()
        return Grid(self.scale, self.zero_point, self.dtype, (quant_min, quant_max))

    def extra_repr(self) -> str:
        if self.per_tensor and not self.scale.is_meta:
            parameters = f"scale={float(self.scale):.6g}, zero_point={int(self.zero_point)}"
        else:
            parameters = f"axis={self.axis}, block_size={self.block_size}"
        return f"{self.dtype}, [{self.quant_min}, {self.quant_max}], {parameters}"

    def _groups(self) -> dict[str, Any]:
        return {"axis": self.axis, "block_size": self.block_size}

    def _range(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "quant_min": self.quant_min, "quant_max": self.quant_max}

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self.quant_min, self.quant_max = self.bounds.tolist()
