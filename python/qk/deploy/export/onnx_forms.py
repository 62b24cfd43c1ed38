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
from qk.deploy.ops import (
    Add,
    Binary,
    Constant,
    DequantizeActivation,
    Mul,
    QuantizeActivation,
    Rescale,
    Softmax,
    Sub,
    Table,
)
from qk.deploy.pooling import AveragePool, Mean, Selection, map_values
from qk.quantization._graph.layer import Layer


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

    def __init__(self, grid: Grid, clips: bool = False) -> None:
        super().__init__(grid, offset=grid._unsigned_offset)
        bounds, dtype = grid.bounds.int() + grid._unsigned_offset, self.zero_point.dtype
        self.narrow = bounds.tolist() != [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
        for name, bound in zip(("low", "high"), bounds, strict=True) if self.narrow or clips else ():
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


class _Quantize(nn.Module):
    def __init__(self, op: QuantizeActivation) -> None:
        super().__init__()
        self.output_grid = _Activation(op.output_grid)

    def forward(self, x: Tensor) -> Tensor:
        return self.output_grid.quantize(x)


class _Layer(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, layer: IntegerLayer) -> None:
        super().__init__()
        self.op = layer.op
        weight, weight_grid, self.spreads = layer.weight, layer.weight_grid, None
        if layer._is_transposed:
            self.op, self.spreads = _as_convolution(layer)
            weight, count = layer._by_output(weight).flip(*range(2, weight.dim())), len(layer.bias)
            scale, zero_point = weight_grid.scale, weight_grid.zero_point
            scale, zero_point = (each.repeat(count // each.numel()) for each in (scale, zero_point))
            weight_grid = Grid(scale, zero_point, weight_grid._format._replace(axis=0))
        self.fill = int(layer.input_grid.zero_point) + layer.input_grid._unsigned_offset
        self.register_buffer("weight", weight)
        # DequantizeLinear has no int64, so such a bias is stored as what that would give.
        is_wide = layer.bias.dtype == torch.int64
        self.register_buffer("bias", layer.accumulator_grid().scale * layer.bias if is_wide else layer.bias)
        step = layer.accumulator_scale[: weight_grid.scale.numel()]
        bias_grid = Grid(step, torch.zeros_like(step), AffineFormat.of(torch.int32, axis=weight_grid.axis))
        self.input_grid = _Activation(layer.input_grid)
        self.weight_grid = _Stored(weight_grid, weight.shape)
        self.bias_grid = _Stored(bias_grid, layer.bias.shape)
        self.output_grid = None if layer.output_grid is None else _Activation(layer.output_grid)

    def forward(self, q: Tensor) -> Tensor:
        if self.op.kind == "linear" and q.dim() != 2:  # only a Gemm fuses with its bias
            return self.forward(q.reshape(-1, q.shape[-1])).reshape(*q.shape[:-1], len(self.weight))
        if self.spreads is not None:
            q = _spread(q, *self.spreads, self.fill)
        weight, bias = self.weight_grid.dequantize(self.weight), self.bias_grid.dequantize(self.bias)
        y = self.op.compute(self.input_grid.dequantize(q), weight, bias)
        return y if self.output_grid is None else self.output_grid.quantize(y)


def _as_convolution(layer: IntegerLayer) -> tuple[Layer, tuple[list[int], list[int]]]:
    """onnxruntime has no integer transposed convolution. It is a plain one, of a spread-out input.

    Gives the plain one, and the strides and the padding for `_spread`.
    """
    options, rank = layer.op.options, layer.weight.dim() - 2
    stride, padding, extra, dilation = (
        list(options[name]) * (rank // len(options[name]))
        if isinstance(options[name], tuple)
        else [options[name]] * rank
        for name in ("stride", "padding", "output_padding", "dilation")
    )
    pads = []
    for dim in reversed(range(rank)):
        margin = dilation[dim] * (layer.weight.shape[2 + dim] - 1) - padding[dim]
        pads += [margin, margin + extra[dim] - (stride[dim] - 1)]
    return Layer(layer.op.name, "conv", {"dilation": dilation, "groups": options["groups"]}), (stride, pads)


def _spread(q: Tensor, stride: list[int], pads: list[int], zero: int) -> Tensor:
    """With `stride - 1` zeros after each element, and then padded. onnxruntime cannot pad int16."""
    wide = q.int() if q.dtype == torch.int16 else q
    for dim, step in enumerate(stride, q.dim() - len(stride)):
        after = [0, 0] * (q.dim() - 1 - dim) + [0, step - 1]
        wide = nn.functional.pad(wide.unsqueeze(dim + 1), after, value=zero).flatten(dim, dim + 1)
    return nn.functional.pad(wide, pads, value=zero).to(q.dtype)


class _Unary(nn.Module):
    def __init__(self, op: Table | Selection | AveragePool | Mean | Rescale | Softmax) -> None:
        super().__init__()
        self.op: nn.Module
        vars(self)["op"] = op  # not as a submodule, since its tensors are no part of the file
        self.input_grid, self.output_grid = _Activation(op.input_grid), _Activation(op.output_grid)

    def forward(self, q: Tensor, *args: Any, **kwargs: Any) -> Any:
        assert isinstance(self.op, Table | Selection)
        result = self.op._in_float(self.input_grid.dequantize(q), *args, **kwargs)
        return map_values(self.output_grid.quantize, result)


class _Table(_Unary):
    def __init__(self, op: Table) -> None:
        if op.function == "tanh" and op._is_a_sigmoid():
            op = Table("sigmoid", op.input_grid._rescaled(2), op._sigmoid_grid(), op.runtime)
        super().__init__(op)


class _Softmax(_Unary):
    def forward(self, q: Tensor, *_: Any) -> Tensor:
        assert isinstance(self.op, Softmax)
        return self.output_grid.quantize(self.input_grid.dequantize(q).softmax(self.op.dim))


class _Rescale(_Unary):
    def __init__(self, op: Rescale) -> None:
        super().__init__(op)
        self.input_grid = _Activation(op.input_grid, clips=True)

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


class _Binary(nn.Module):
    """onnxruntime has no integer difference. Flipping a code's bits, and its zero point's, negates it."""

    def __init__(self, op: Binary) -> None:
        super().__init__()
        self.input_grid, self.other_grid = _Activation(op.input_grid), _Activation(op.other_grid)
        self.output_grid, self.kind = _Activation(op.output_grid), type(op)
        if self.kind is Sub:
            self.other_grid.zero_point.bitwise_not_()

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        a, b = self.input_grid.dequantize(a), self.other_grid.dequantize(~b if self.kind is Sub else b)
        return self.output_grid.quantize(a * b if self.kind is Mul else a + b)


_FORMS: dict[type[nn.Module], type[nn.Module]] = {
    QuantizeActivation: _Quantize,
    IntegerLayer: _Layer,
    **dict.fromkeys([Add, Sub, Mul], _Binary),
    Mean: _Mean,
    Rescale: _Rescale,
    AveragePool: _AveragePool,
    Table: _Table,
    Softmax: _Softmax,
    Selection: _Unary,
}


def share_grids(model: nn.Module) -> None:
    """Leaves one module for equal grids. Some of torch.export's time goes as the square of the buffers."""
    shared: dict[Any, nn.Module] = {}
    for owner in list(model.modules()):
        for name, grid in list(owner.named_children()):
            if isinstance(grid, _Activation) and not grid.attributes:
                key = grid.narrow, *((each.dtype, each.item()) for each in grid.buffers())
                if shared.setdefault(key, grid) is not grid:
                    delattr(owner, name)
                    vars(owner)[name] = shared[key]


def onnx_form(op: nn.Module) -> nn.Module:
    """An op that only goes off a grid is its own form, once that grid is replaced.

    So is a Resize, whose integer arithmetic is traced: onnxruntime's own would round down.
    """
    if type(op) in _FORMS:
        return _FORMS[type(op)](op)
    if isinstance(op, DequantizeActivation):
        op.add_module("input_grid", _Activation(op.input_grid))
    elif isinstance(op, Constant):
        grid = op.output_grid
        op.values = (op.values.int() + grid._unsigned_offset).to(_Activation(grid).zero_point.dtype)
    elif isinstance(op, FloatLayer | StoredWeight) and isinstance(op.weight_grid, Grid):
        op.add_module("weight_grid", _Stored(op.weight_grid, op.weight.shape))
    return op
