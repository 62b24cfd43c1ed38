"""Fake quantization as ONNX's QuantizeLinear and DequantizeLinear, for both of torch's exporters."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from qk._training.step import Step

_CONTAINERS = (torch.uint8, torch.int8, torch.uint16, torch.int16)


def quantize_dequantize(x: Tensor, step: Step, scale: Tensor, zero_point: Tensor) -> Tensor:
    container = _container(step)
    attributes, shape = _granularity(x, step, scale)
    scale, zero_point = scale.detach().reshape(shape), zero_point.detach().reshape(shape)
    values = _cast(x, torch.float32)
    # QuantizeLinear saturates only to its dtype. Clamping first leaves the pair adjacent, to be fused.
    if (step.quant_min, step.quant_max) != (torch.iinfo(container).min, torch.iinfo(container).max):
        bounds = ((bound - zero_point).float() * scale for bound in (step.quant_min, step.quant_max))
        low, high = (_spread(bound, x, attributes) for bound in bounds)
        values = torch.minimum(torch.maximum(values, low), high) if attributes else values.clamp(low, high)
    zero_point = zero_point.to(container)
    if not torch.compiler.is_compiling():
        return _cast(_TracedPair.apply(values, scale, zero_point, attributes), x.dtype)
    for op, dtype in (("QuantizeLinear", container), ("DequantizeLinear", torch.float32)):
        inputs = (values, scale, zero_point)
        values = torch.onnx.ops.symbolic(op, inputs, dict(attributes), dtype=dtype, shape=x.shape)
    return _cast(values, x.dtype)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _container(step: Step) -> torch.dtype:
    for dtype in _CONTAINERS:
        if torch.iinfo(dtype).min <= step.quant_min and step.quant_max <= torch.iinfo(dtype).max:
            return dtype
    raise RuntimeError(f"qk: ONNX has no quantized type for the range [{step.quant_min}, {step.quant_max}]")


def _granularity(x: Tensor, step: Step, scale: Tensor) -> tuple[dict[str, int], tuple[int, ...]]:
    """The two nodes' attributes, and the shape that they take their parameters in."""
    groups = tuple(int(size) for size in scale.shape)
    varying = [axis for axis, size in enumerate(groups) if size != 1]
    if not varying:
        return {}, ()
    if step.block_size is None:
        return {"axis": (step.axis or 0) % x.dim()}, (-1,)
    if len(varying) == 1 and step.block_size[varying[0]] == 1:
        return {"axis": varying[0]}, (-1,)
    blocked = [axis for axis, size in enumerate(step.block_size) if size != 1]
    if len(blocked) > 1:
        raise RuntimeError(
            f"qk: block_size is {list(step.block_size)}, but ONNX has blocks along one axis only"
        )
    axis = blocked[0] if blocked else 0
    size = int(x.shape[axis]) if step.block_size[axis] == -1 else step.block_size[axis]
    return {"axis": axis, "block_size": size}, groups


def _spread(values: Tensor, x: Tensor, attributes: dict[str, int]) -> Tensor:
    """One value for each group, in a shape that broadcasts to x."""
    if not attributes:
        return values
    axis = attributes["axis"]
    if "block_size" not in attributes:
        return values.reshape(-1, *[1] * (x.dim() - axis - 1))
    return values.index_select(axis, torch.arange(x.shape[axis], device=x.device) // attributes["block_size"])


class _TracedPair(Function):
    """The TorchScript exporter runs the model as it traces it, and then asks for the nodes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, zero_point: Tensor, attributes: dict[str, int]) -> Any:
        info, axis = torch.iinfo(zero_point.dtype), attributes.get("axis")
        blocks = None
        if "block_size" in attributes:
            axis, blocks = None, [attributes["block_size"] if d == axis else 1 for d in range(x.dim())]
        return torch.ops.qk.fake_quant(
            x, scale, zero_point.int(), info.min, info.max, axis=axis, block_size=blocks, divide=True
        )

    @staticmethod
    def symbolic(graph: Any, x: Any, scale: Any, zero_point: Any, attributes: dict[str, int]) -> Any:
        typed = {f"{name}_i": value for name, value in attributes.items()}
        quantized = graph.op("QuantizeLinear", x, scale, zero_point, **typed)
        return graph.op("DequantizeLinear", quantized, scale, zero_point, **typed)
