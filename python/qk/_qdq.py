"""QuantizeLinear and DequantizeLinear nodes, for code that one of torch's ONNX exporters is tracing.

Both a fake-quant module under `torch.onnx.export` and the Quantizer's `export_onnx` emit theirs from here.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from qk import _torch
from qk._formats import AffineFormat, first_that_holds

_CONTAINERS = (torch.uint8, torch.int8, torch.uint16, torch.int16)


def node(
    op: str, *inputs: Tensor, dtype: torch.dtype | None = None, shape: Any = None, **attributes: int
) -> Tensor:
    """By default its result is like its first input."""
    dtype, shape = dtype or inputs[0].dtype, inputs[0].shape if shape is None else shape
    return torch.onnx.ops.symbolic(op, inputs, dict(attributes), dtype=dtype, shape=shape)


class QParams(NamedTuple):
    """In the form that the two nodes take. The zero point has the dtype of the codes."""

    scale: Tensor
    zero_point: Tensor
    attributes: dict[str, int]

    @classmethod
    def of(
        cls, format: AffineFormat, scale: Tensor, zero_point: Tensor, shape: Sequence[int] = ()
    ) -> QParams:
        """Blocks need the shape of the tensor."""
        if format.axis is not None:
            return cls(scale, zero_point, {"axis": format.axis})
        varying = [dim for dim, size in enumerate(scale.shape) if size != 1]
        if format.block_size is None or not varying:
            return cls(scale.reshape(()), zero_point.reshape(()), {})
        blocks = format.block_size
        if len(varying) == 1 and blocks[varying[0]] == 1:
            return cls(scale.flatten(), zero_point.flatten(), {"axis": varying[0]})

        # ONNX's blocks run along one axis, so the parameters are repeated along the others.
        axis = max(range(len(blocks)), key=lambda dim: (blocks[dim] != 1, blocks[dim]))
        for dim, block in enumerate(blocks):
            if dim != axis and block != 1:
                scale, zero_point = (_repeated(each, dim, block, shape[dim]) for each in (scale, zero_point))
        size = int(shape[axis]) if blocks[axis] == -1 else blocks[axis]
        return cls(scale, zero_point, {"axis": axis, "block_size": size})

    def quantize(self, x: Tensor) -> Tensor:
        return node(
            "QuantizeLinear", x, self.scale, self.zero_point, dtype=self.zero_point.dtype, **self.attributes
        )

    def dequantize(self, q: Tensor) -> Tensor:
        return node(
            "DequantizeLinear", q, self.scale, self.zero_point, dtype=torch.float32, **self.attributes
        )

    def value_of(self, code: int, x: Tensor) -> Tensor:
        """What the code stands for in each group, in a shape that broadcasts to x."""
        values = (code - self.zero_point).float() * self.scale
        if (axis := self.attributes.get("axis")) is None:
            return values
        if "block_size" in self.attributes:
            return _repeated(values, axis, self.attributes["block_size"], x.shape[axis])
        return values.reshape(-1, *[1] * (x.dim() - axis % x.dim() - 1))


def _repeated(values: Tensor, dim: int, block: int, size: int) -> Tensor:
    positions = torch.arange(size, device=values.device)
    return values.index_select(dim, positions * 0 if block == -1 else positions // block)


def fake_quantize(x: Tensor, format: AffineFormat, scale: Tensor, zero_point: Tensor) -> Tensor:
    """The pair that stands for a fake-quant module."""
    if format.rounding != "half_even":
        raise RuntimeError(
            f"qk: the rounding is {format.rounding}, but ONNX's QuantizeLinear has only half_even"
        )
    if (container := first_that_holds(format.quant_min, format.quant_max, _CONTAINERS)) is None:
        raise RuntimeError(
            f"qk: ONNX has no quantized type for the range [{format.quant_min}, {format.quant_max}]"
        )
    if (container.bits > 8 or format.block_size) and (opset := _torch.onnx_opset()) < 21:
        raise RuntimeError(
            f"qk: ONNX has 16-bit ranges and blocks from opset 21, but opset_version is {opset}"
        )
    if format.axis is not None:
        format = format._replace(axis=format.axis % x.dim())
    qparams = QParams.of(format, scale.detach(), zero_point.detach(), x.shape)
    values = _cast(x, torch.float32)
    # QuantizeLinear saturates only to its dtype. Clamping first leaves the pair adjacent, to be fused.
    if (format.quant_min, format.quant_max) != (container.lowest, container.highest):
        low, high = qparams.value_of(format.quant_min, x), qparams.value_of(format.quant_max, x)
        values = (
            torch.minimum(torch.maximum(values, low), high) if qparams.attributes else values.clamp(low, high)
        )
    qparams = qparams._replace(zero_point=qparams.zero_point.to(container.storage))
    if torch.compiler.is_compiling():
        return _cast(qparams.dequantize(qparams.quantize(values)), x.dtype)
    return _cast(_TracedPair.apply(values, *qparams), x.dtype)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


class _TracedPair(Function):
    """The TorchScript exporter runs the model as it traces it, and then asks for the nodes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, zero_point: Tensor, attributes: dict[str, int]) -> Any:
        axis, blocks = attributes.get("axis"), None
        if "block_size" in attributes:
            axis, blocks = None, tuple(attributes["block_size"] if d == axis else 1 for d in range(x.dim()))
        format = AffineFormat.of(zero_point.dtype, axis=axis, block_size=blocks, divide=True)
        return torch.ops.qk.fake_quant(x, scale, zero_point.int(), **format.options)

    @staticmethod
    def symbolic(graph: Any, x: Any, scale: Any, zero_point: Any, attributes: dict[str, int]) -> Any:
        typed = {f"{name}_i": value for name, value in attributes.items()}
        quantized = graph.op("QuantizeLinear", x, scale, zero_point, **typed)
        return graph.op("DequantizeLinear", quantized, scale, zero_point, **typed)
