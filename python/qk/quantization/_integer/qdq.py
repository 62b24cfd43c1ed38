"""The integer model in ONNX's terms: each op is a float one, between DequantizeLinear and QuantizeLinear.

These modules are only traced. They have the form that onnxruntime fuses back into integer kernels.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

import qk
from qk.quantization._integer.elementwise import Add, Constant, Dequantize, Quantize, Requantize, Table
from qk.quantization._integer.grid import Grid
from qk.quantization._integer.layers import FloatLayer, IntegerLayer, StoredWeight
from qk.quantization._integer.pooling import AveragePool, Mean, Selection, map_values

OPSET = 22  # 21 has int16 and blocks, but sizes the result of pooling with ceil_mode wrongly


def _node(
    op: str, *inputs: Tensor, dtype: torch.dtype | None = None, shape: Any = None, **attrs: int
) -> Tensor:
    dtype, shape = dtype or inputs[0].dtype, inputs[0].shape if shape is None else shape
    return torch.onnx.ops.symbolic(op, inputs, dict(attrs), dtype=dtype, shape=shape, version=OPSET)


class _Activation(nn.Module):
    """Stands in for an activation's Grid. int8 becomes uint8, since on x86 onnxruntime fuses only that."""

    scale: Tensor
    zero_point: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self.dtype = torch.uint8 if grid.unsigned_offset else grid.dtype
        self.attrs = {} if grid.axis is None else {"axis": grid.axis}
        bounds = grid.bounds.int() + grid.unsigned_offset
        self.narrow = bounds.tolist() != [torch.iinfo(self.dtype).min, torch.iinfo(self.dtype).max]
        self.register_buffer("scale", grid.scale)
        self.register_buffer("zero_point", (grid.zero_point + grid.unsigned_offset).to(self.dtype))
        for name, bound in zip(("low", "high"), bounds, strict=True):
            # onnxruntime cannot clip int16.
            self.register_buffer(name, bound.to(torch.uint8 if self.dtype == torch.uint8 else torch.int32))

    def clip(self, q: Tensor) -> Tensor:
        return _node("Clip", q.to(self.low.dtype), self.low, self.high).to(self.dtype)

    def quantize(self, x: Tensor) -> Tensor:
        q = _node("QuantizeLinear", x.float(), self.scale, self.zero_point, dtype=self.dtype, **self.attrs)
        return self.clip(q) if self.narrow else q

    def dequantize(self, q: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        if q.is_floating_point():  # accumulators, which ONNX leaves as floats
            return q.to(dtype)
        x = _node("DequantizeLinear", q, self.scale, self.zero_point, dtype=torch.float32, **self.attrs)
        return x.to(dtype)


class _Parameter(nn.Module):
    """Stands in for the Grid of a weight or a bias."""

    scale: Tensor
    zero_point: Tensor

    def __init__(self, grid: Grid, shape: torch.Size) -> None:
        super().__init__()
        scale, zero_point = grid.scale, grid.zero_point.to(grid.dtype)
        self.attrs = {} if grid.axis is None else {"axis": grid.axis}
        if grid.block_size is not None:
            # ONNX's blocks run along one axis, so the parameters are repeated along the others.
            blocks = [
                size if block == -1 else block for size, block in zip(shape, grid.block_size, strict=True)
            ]
            axis = blocks.index(max(blocks))
            self.attrs = {"axis": axis, "block_size": blocks[axis]}
            for dim in set(range(len(shape))) - {axis}:
                index = torch.arange(shape[dim]) // blocks[dim]
                scale, zero_point = scale.index_select(dim, index), zero_point.index_select(dim, index)
        self.register_buffer("scale", scale)
        self.register_buffer("zero_point", zero_point)

    def dequantize(self, q: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        x = _node("DequantizeLinear", q, self.scale, self.zero_point, dtype=torch.float32, **self.attrs)
        return x.to(dtype)


class _EagerWeight(nn.Module):
    """Stands in for the parametrization that dequantizes a weight in eager mode."""

    def __init__(self, dequantize: Any, weight: Any) -> None:
        super().__init__()
        axis, block_size, self.dtype = (dequantize._options[name] for name in ("axis", "block_size", "dtype"))
        grid = Grid(dequantize.scale, dequantize.zero_point, weight.dtype, None, axis, block_size)
        self.weight_grid = _Parameter(grid, weight.shape)

    def forward(self, weight: Tensor) -> Tensor:
        return self.weight_grid.dequantize(weight, self.dtype)


class _Layer(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, layer: IntegerLayer) -> None:
        super().__init__()
        self.op = layer.op
        self.register_buffer("weight", layer.weight)
        self.register_buffer("bias", layer.bias)
        weight_grid = layer.weight_grid
        step = layer.accumulator_scale[: weight_grid.scale.numel()]
        bias_grid = Grid(step, torch.zeros_like(step), torch.int32, axis=weight_grid.axis)
        self.input_grid = _Activation(layer.input_grid)
        self.weight_grid = _Parameter(weight_grid, layer.weight.shape)
        self.bias_grid = _Parameter(bias_grid, layer.bias.shape)
        self.output_grid = None if layer.output_grid is None else _Activation(layer.output_grid)

    def forward(self, q: Tensor) -> Tensor:
        if self.op.kind == "linear" and q.dim() != 2:  # only a Gemm fuses with its bias
            return self.forward(q.reshape(-1, q.shape[-1])).reshape(*q.shape[:-1], len(self.weight))
        weight, bias = self.weight_grid.dequantize(self.weight), self.bias_grid.dequantize(self.bias)
        y = self.op.compute(self.input_grid.dequantize(q), weight, bias)
        return y if self.output_grid is None else self.output_grid.quantize(y)


class _Unary(nn.Module):
    def __init__(self, op: Table | Selection | AveragePool | Mean | Requantize) -> None:
        super().__init__()
        self.op = op
        self.input_grid, self.output_grid = _Activation(op.input_grid), _Activation(op.output_grid)

    def forward(self, q: Tensor, *args: Any, **kwargs: Any) -> Any:
        assert isinstance(self.op, Table | Selection)
        result = self.op.in_float(self.input_grid.dequantize(q), *args, **kwargs)
        return map_values(self.output_grid.quantize, result)


class _Requantize(_Unary):
    def forward(self, q: Tensor, *_: Any) -> Tensor:
        # The Clip changes nothing. It stops onnxruntime from merging two roundings in a row into one.
        return self.output_grid.quantize(self.input_grid.dequantize(self.input_grid.clip(q)))


class _AveragePool(_Unary):
    def forward(self, q: Tensor, *_: Any) -> Tensor:
        assert isinstance(self.op, AveragePool)
        window, x = self.op.window, self.input_grid.dequantize(q)
        average = window.average(x)
        if not (window.ceil_mode and window.count_include_pad):
            return self.output_grid.quantize(average)

        # QLinearAveragePool would count the part of a window that overhangs the padding, and torch does not.
        if any(window.padding):
            x = nn.functional.pad(x, [size for size in reversed(window.padding) for _ in range(2)])
            x = self.input_grid.dequantize(self.input_grid.quantize(x))
        bare = replace(window, padding=(0,) * len(window.padding), count_include_pad=False)
        return self.output_grid.quantize(bare.average(x))[tuple(map(slice, average.shape))]


class _Mean(_Unary):
    """ReduceMean does not fuse, so the dimensions are brought to the end for GlobalAveragePool."""

    def forward(self, q: Tensor, *_: Any) -> Tensor:
        assert isinstance(self.op, Mean)
        dims = sorted(dim % q.dim() for dim in self.op.dims)
        shape = [1 if dim in dims else size for dim, size in enumerate(q.shape)]
        if dims != list(range(2, q.dim())):
            kept = [dim for dim in range(q.dim()) if dim not in dims]
            q = q.permute(*kept, *dims).flatten(len(kept))
            q = q.reshape(-1, 1, q.shape[-1])
        pooled = [*q.shape[:2], *[1] * (q.dim() - 2)]
        mean = self.output_grid.quantize(
            _node("GlobalAveragePool", self.input_grid.dequantize(q), shape=pooled)
        )
        return mean.reshape([size for dim, size in enumerate(shape) if self.op.keepdim or dim not in dims])


class _Add(nn.Module):
    def __init__(self, add: Add) -> None:
        super().__init__()
        self.input_grid, self.other_grid = _Activation(add.input_grid), _Activation(add.other_grid)
        self.output_grid = _Activation(add.output_grid)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.output_grid.quantize(self.input_grid.dequantize(a) + self.other_grid.dequantize(b))


_FORMS: dict[type[nn.Module], type[nn.Module]] = {
    IntegerLayer: _Layer,
    Add: _Add,
    Mean: _Mean,
    Requantize: _Requantize,
    AveragePool: _AveragePool,
    Table: _Unary,
    Selection: _Unary,
}


def rewrite(module: Any) -> nn.Module:
    """Gives an integer model on the CPU its ONNX form, in place."""
    if type(module) in _FORMS:
        return _FORMS[type(module)](module)
    if isinstance(module, Quantize):
        module.add_module("output_grid", _Activation(module.output_grid))
    elif isinstance(module, Constant):
        grid = module.output_grid
        module.values = (module.values.int() + grid.unsigned_offset).to(_Activation(grid).dtype)
    elif isinstance(module, Dequantize):
        module.add_module("input_grid", _Activation(module.input_grid))
    elif isinstance(module, FloatLayer | StoredWeight):
        if module.weight_grid is not None:
            module.add_module("weight_grid", _Parameter(module.weight_grid, module.weight.shape))
    elif isinstance(module, ParametrizationList) and isinstance(module[0], qk.Dequantize):
        module[0] = _EagerWeight(module[0], module.original)
    else:
        for name, child in module.named_children():
            setattr(module, name, rewrite(child))
    return module  # type: ignore[no-any-return]
