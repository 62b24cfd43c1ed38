"""The integer model in ONNX's terms: each op is a float one, between DequantizeLinear and QuantizeLinear.

These modules are only traced. They have the form that onnxruntime fuses back into integer kernels.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qk._formats import AffineFormat
from qk._qdq import QParams, node
from qk.deploy.grid import Grid
from qk.deploy.layers import FloatLayer, IntegerLayer, StoredWeight
from qk.deploy.ops import Add, Constant, DequantizeActivation, QuantizeActivation, Rescale, Table
from qk.deploy.pooling import AveragePool, Mean, Selection, map_values


class _Stored(nn.Module):
    """Stands in for the Grid of a weight or a bias. Its buffers become the file's constants."""

    scale: Tensor
    zero_point: Tensor

    def __init__(self, grid: Grid, shape: torch.Size | tuple[()] = (), offset: int = 0) -> None:
        super().__init__()
        zero_point = (grid.zero_point + offset).to(torch.uint8 if offset else grid.dtype)
        scale, zero_point, self.attributes = QParams.of(grid._format, grid.scale, zero_point, shape)
        self.register_buffer("scale", scale)
        self.register_buffer("zero_point", zero_point)

    @property
    def qparams(self) -> QParams:
        return QParams(self.scale, self.zero_point, self.attributes)

    def dequantize(self, q: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Accumulators are floats already, as ONNX leaves them."""
        return (q if q.is_floating_point() else self.qparams.dequantize(q)).to(dtype)


class _Activation(_Stored):
    """Stands in for an activation's Grid. int8 becomes uint8, since on x86 onnxruntime fuses only that."""

    low: Tensor
    high: Tensor

    def __init__(self, grid: Grid) -> None:
        super().__init__(grid, offset=grid._unsigned_offset)
        bounds, dtype = grid.bounds.int() + grid._unsigned_offset, self.zero_point.dtype
        self.narrow = bounds.tolist() != [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
        for name, bound in zip(("low", "high"), bounds, strict=True):
            # onnxruntime cannot clip int16.
            self.register_buffer(name, bound.to(torch.uint8 if dtype == torch.uint8 else torch.int32))

    def clip(self, q: Tensor) -> Tensor:
        return node("Clip", q.to(self.low.dtype), self.low, self.high).to(self.zero_point.dtype)

    def quantize(self, x: Tensor) -> Tensor:
        """It clips afterwards, since the op before it fuses only with a QuantizeLinear that comes next."""
        q = self.qparams.quantize(x.float())
        return self.clip(q) if self.narrow else q


class EagerWeight(nn.Module):
    """Stands in for the parametrization that dequantizes a weight in eager mode."""

    def __init__(self, dequantize: Any, weight: Any) -> None:
        super().__init__()
        axis, blocks, self.dtype = (dequantize._options[name] for name in ("axis", "block_size", "dtype"))
        grid = Grid(
            dequantize.scale,
            dequantize.zero_point,
            AffineFormat.of(weight.dtype, axis=axis, block_size=blocks),
        )
        self.weight_grid = _Stored(grid, weight.shape)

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
        bias_grid = Grid(step, torch.zeros_like(step), AffineFormat.of(torch.int32, axis=weight_grid.axis))
        self.input_grid = _Activation(layer.input_grid)
        self.weight_grid = _Stored(weight_grid, layer.weight.shape)
        self.bias_grid = _Stored(bias_grid, layer.bias.shape)
        self.output_grid = None if layer.output_grid is None else _Activation(layer.output_grid)

    def forward(self, q: Tensor) -> Tensor:
        if self.op.kind == "linear" and q.dim() != 2:  # only a Gemm fuses with its bias
            return self.forward(q.reshape(-1, q.shape[-1])).reshape(*q.shape[:-1], len(self.weight))
        weight, bias = self.weight_grid.dequantize(self.weight), self.bias_grid.dequantize(self.bias)
        y = self.op.compute(self.input_grid.dequantize(q), weight, bias)
        return y if self.output_grid is None else self.output_grid.quantize(y)


class _Unary(nn.Module):
    def __init__(self, op: Table | Selection | AveragePool | Mean | Rescale) -> None:
        super().__init__()
        self.op = op
        self.input_grid, self.output_grid = _Activation(op.input_grid), _Activation(op.output_grid)

    def forward(self, q: Tensor, *args: Any, **kwargs: Any) -> Any:
        assert isinstance(self.op, Table | Selection)
        result = self.op._in_float(self.input_grid.dequantize(q), *args, **kwargs)
        return map_values(self.output_grid.quantize, result)


class _Rescale(_Unary):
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
            node("GlobalAveragePool", self.input_grid.dequantize(q), shape=pooled)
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
    Rescale: _Rescale,
    AveragePool: _AveragePool,
    Table: _Unary,
    Selection: _Unary,
}


def onnx_form(op: nn.Module) -> nn.Module:
    """An op that only goes on or off a grid is its own form, once that grid is replaced."""
    if type(op) in _FORMS:
        return _FORMS[type(op)](op)
    if isinstance(op, QuantizeActivation):
        op.add_module("output_grid", _Activation(op.output_grid))
    elif isinstance(op, DequantizeActivation):
        op.add_module("input_grid", _Activation(op.input_grid))
    elif isinstance(op, Constant):
        grid = op.output_grid
        op.values = (op.values.int() + grid._unsigned_offset).to(_Activation(grid).zero_point.dtype)
    elif isinstance(op, FloatLayer | StoredWeight) and isinstance(op.weight_grid, Grid):
        op.add_module("weight_grid", _Stored(op.weight_grid, op.weight.shape))
    return op
