"""Weights in a block format, with their codes packed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from qk._block_formats import Format
from qk._buffers import ExactBuffers
from qk._ops.backends.kernels import as_bytes
from qk._ops.block_functions import block_dequant, block_quant, pack, tensor_scale, unpack


class PackedGrid(ExactBuffers):
    """What the packed codes of one weight mean. It takes the place of a Grid.

    Each index of the weight's first dimension has a row of codes, in `stream` order. Signed integers are in
    two's complement, and a scale of 8 bits is kept as its code.
    """

    format: Format
    shape: tuple[int, ...]
    scale: Tensor
    offset: Tensor | None
    tensor_scale: Tensor | None

    def __init__(
        self, weight: Tensor, format: Format, min_val: Tensor | None = None, max_val: Tensor | None = None
    ) -> None:
        super().__init__()
        self.format, self.shape = format, tuple(weight.shape)
        self.register_buffer("tensor_scale", tensor_scale(weight, format) if format.tensor_scale else None)
        for name, end in (("min_val", min_val), ("max_val", max_val)):
            self.register_buffer(name, end if end is None else end.clone(), persistent=False)
        _, scale, offset = self._rounded(weight)
        self.register_buffer("scale", as_bytes(scale))
        self.register_buffer("offset", offset)

    def quantize(self, weight: Tensor) -> Tensor:
        """The packed codes of the weight that it was made from."""
        codes = self._rounded(weight)[0]
        return pack(codes.flatten(1) if codes.dim() > 1 else codes.flatten(), self.format.bits)

    def dequantize(self, packed: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        length = torch.Size(self.shape[1:] or self.shape).numel()
        signed = self.format._type.storage == torch.int8
        codes = unpack(packed, self.format.bits, length=length, dtype=torch.int8 if signed else torch.uint8)
        return block_dequant(
            codes.view(self.shape), self.scale, self.offset, self.format, self.tensor_scale, dtype=dtype
        )

    def _rounded(self, weight: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        ends: Any = {name: self._buffers[name] for name in ("min_val", "max_val")}
        return block_quant(weight.detach(), self.format, self.tensor_scale, **ends)

    def extra_repr(self) -> str:
        return f"{self.format.name}, shape={self.shape}"
