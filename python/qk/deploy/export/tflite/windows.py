"""Convolutions, pooling and resizing, which work on NHWC images. A sequence is an image one row high."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qk.deploy.export.tflite.activations import fused
from qk.deploy.export.tflite.layout import Unwritable, Value, Writer, channels_last, plain
from qk.deploy.export.tflite.moves import padded, sliced
from qk.deploy.layers import IntegerLayer
from qk.deploy.pooling import AveragePool

_NHWC = channels_last(4)
_SAME, _VALID = 0, 1

Shape = Sequence[int]


class _Geometry(NamedTuple):
    """For the height and the width. The kernel's size includes its dilation."""

    kernel: Shape
    stride: Shape
    before: Shape  # the padding. What comes after follows from the output's size.

    def pads(self, x: Value, shape: Shape) -> list[tuple[int, int]]:
        sizes = zip(x.shape[2:], shape[2:], *self, strict=True)
        return [
            (pad, max((new - 1) * stride + kernel - old - pad, 0)) for old, new, kernel, stride, pad in sizes
        ]

    def is_same(self, x: Value, shape: Shape) -> bool:
        """Whether it is LiteRT's SAME, which puts an odd pixel at the end."""
        sizes = zip(x.shape[2:], shape[2:], self.stride, self.pads(x, shape), strict=True)
        return all(new == -(-old // stride) and pads[0] == sum(pads) // 2 for old, new, stride, pads in sizes)

    def apply(
        self, writer: Writer, x: Value, shape: Shape, fill: int | None = None
    ) -> tuple[int, dict[str, int]]:
        """The operator's input, and its options."""
        is_same = self.is_same(x, shape)
        x = replace(x, tensor=writer.tensor(x, _NHWC), order=_NHWC, reshapes=None)
        x = x if is_same else padded(writer, x, self.pads(x, shape), fill)
        options = {
            "padding": _SAME if is_same else _VALID,
            "strideH": self.stride[0],
            "strideW": self.stride[1],
        }
        return writer.tensor(x, _NHWC), options


def _as_image(shape: Shape, rank: int) -> list[int]:
    if rank > 2:
        raise Unwritable("LiteRT has no integer ops in three dimensions")
    return [*[1] * (rank + 2 - len(shape)), *shape[:-rank], *[1] * (2 - rank), *shape[-rank:]]


def _in_2d(values: int | Shape, rank: int, neutral: int = 1) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return [neutral] * (2 - rank) + values * (rank // len(values))


def _parameters(writer: Writer, op: IntegerLayer, weight: Tensor, axis: int = 0) -> list[int]:
    grid = op.weight_grid
    if grid.dtype != torch.int8 or grid.zero_point.any() or op.weight.min() < -127:
        raise Unwritable(
            "LiteRT's weights are symmetric, and within ±127. "
            "Prepare the model with QuantizerConfig.presets.litert()"
        )
    scales = grid.scale.flatten().repeat(len(op.bias) // grid.scale.numel())
    return [
        writer.file.constant(f"{writer.name}.weight", weight, scales, 0, axis),
        writer.file.constant(f"{writer.name}.bias", op.bias, op.accumulator_scale),
    ]


def linear(writer: Writer, op: IntegerLayer, x: Value, shape: Shape) -> Value:
    """After a flatten, the weight's columns are put in the image's order, so that nothing is transposed."""
    weight, source = op.weight, x.reshapes
    if source and source.order[:1] == (0,) and x.shape == (source.shape[0], weight.shape[1]):
        weight = weight.view(-1, *source.shape[1:]).permute(source.order).flatten(1)
        stored = replace(source, shape=tuple(source.stored_shape), order=plain(len(source.shape)))
        x = writer.reshaped(stored, x.shape)
    last = len(x.shape) - 1
    order = x.order if x.order[-1] == last else plain(len(x.shape))
    inputs = [writer.tensor(x, order), *_parameters(writer, op, weight)]
    return fused(writer, "FULLY_CONNECTED", inputs, shape, order, op.output_grid, keepNumDims=len(shape) != 2)


def convolution(writer: Writer, op: IntegerLayer, x: Value, shape: Shape) -> Value:
    options, rank = op.op.options, op.weight.dim() - 2
    x, size, weight = writer.reshaped(x, _as_image(x.shape, rank)), _as_image(shape, rank), op.weight
    weight = weight.view(_as_image(weight.shape, rank))
    stride, dilation = (_in_2d(options[name], rank) for name in ("stride", "dilation"))
    kernel = [(length - 1) * gap + 1 for length, gap in zip(weight.shape[2:], dilation, strict=True)]
    named = {"same": [(length - 1) // 2 for length in kernel], "valid": [0, 0]}
    padding = (
        named[options["padding"]]
        if isinstance(options["padding"], str)
        else _in_2d(options["padding"], rank, 0)
    )
    geometry = _Geometry(kernel, stride, padding)
    if op.op.kind == "conv_transpose":
        if options["groups"] > 1 or max(dilation) > 1:
            raise Unwritable(
                "LiteRT's transposed convolution has no groups or dilation. Upsample, then convolve"
            )
        return writer.reshaped(_transposed(writer, op, x, weight, geometry, size), shape)

    tensor, fields = geometry.apply(writer, x, size)
    fields |= {"dilationHFactor": dilation[0], "dilationWFactor": dilation[1]}
    if options["groups"] == x.shape[1] > 1:
        name, parameters = "DEPTHWISE_CONV_2D", _parameters(writer, op, weight.permute(1, 2, 3, 0), axis=3)
        fields["depthMultiplier"] = size[1] // x.shape[1]
    else:
        name, parameters = "CONV_2D", _parameters(writer, op, weight.permute(_NHWC))
    return writer.reshaped(
        fused(writer, name, [tensor, *parameters], size, _NHWC, op.output_grid, **fields), shape
    )


def _transposed(
    writer: Writer, op: IntegerLayer, x: Value, weight: Tensor, geometry: _Geometry, shape: Shape
) -> Value:
    """It is computed whole, and torch's padding is then cut away."""
    sizes = zip(x.shape[2:], shape[2:], *geometry, strict=True)
    whole = [
        *shape[:2],
        *(max((old - 1) * stride + kernel, pad + new) for old, new, kernel, stride, pad in sizes),
    ]
    filters, bias = _parameters(writer, op, weight.permute(1, 2, 3, 0))
    inputs = [writer.integers([whole[dim] for dim in _NHWC]), filters, writer.tensor(x, _NHWC), bias]
    options = {"padding": _VALID, "strideH": geometry.stride[0], "strideW": geometry.stride[1]}
    result = fused(writer, "TRANSPOSE_CONV", inputs, whole, _NHWC, op.output_grid, **options)
    return sliced(
        writer,
        result,
        [range(pad, pad + size) for pad, size in zip((0, 0, *geometry.before), shape, strict=True)],
    )


def average_pool(writer: Writer, op: AveragePool, x: Value, shape: Shape) -> Value:
    window, rank = op.window, len(op.window.size)
    if not op.input_grid._has_steps_of(op.output_grid):
        raise Unwritable("LiteRT's pooling cannot rescale. Leave its output to share its input's quantizer")
    x, size = writer.reshaped(x, _as_image(x.shape, rank)), _as_image(shape, rank)
    geometry = _Geometry(
        _in_2d(window.size, rank), _in_2d(window.stride, rank), _in_2d(window.padding, rank, 0)
    )
    if window.count_include_pad:  # LiteRT counts no padding of its own
        x = replace(x, tensor=writer.tensor(x, _NHWC), order=_NHWC, reshapes=None)
        x, geometry = (
            padded(writer, x, [(pad, pad) for pad in geometry.before]),
            geometry._replace(before=(0, 0)),
        )
    if any(map(any, geometry.pads(x, size))) and not geometry.is_same(x, size):
        raise Unwritable(
            "LiteRT cannot leave this padding out of an average. Use count_include_pad, and no ceil_mode"
        )
    return writer.reshaped(_pool(writer, "AVERAGE_POOL_2D", x, geometry, size, op.output_grid), shape)


def max_pool(writer: Writer, rank: int, arguments: dict[str, Any], x: Value, shape: Shape) -> Value:
    x, size = writer.reshaped(x, _as_image(x.shape, rank)), _as_image(shape, rank)
    if "output_size" in arguments and not any(old % new for old, new in zip(x.shape, size, strict=True)):
        kernel = [old // new for old, new in zip(x.shape[2:], size[2:], strict=True)]
        geometry = _Geometry(kernel, kernel, (0, 0))
    elif "output_size" in arguments or max(_in_2d(arguments["dilation"], rank)) > 1:
        raise Unwritable("LiteRT's pooling has windows of one size, with no dilation")
    else:
        kernel, stride = arguments["kernel_size"], arguments["stride"] or arguments["kernel_size"]
        geometry = _Geometry(
            _in_2d(kernel, rank), _in_2d(stride, rank), _in_2d(arguments["padding"], rank, 0)
        )
    return writer.reshaped(_pool(writer, "MAX_POOL_2D", x, geometry, size, x.grid), shape)


def _pool(writer: Writer, name: str, x: Value, geometry: _Geometry, shape: Shape, grid: Any) -> Value:
    tensor, options = geometry.apply(writer, x, shape, fill=torch.iinfo(grid.dtype).min)
    options |= {"filterHeight": geometry.kernel[0], "filterWidth": geometry.kernel[1]}
    return fused(writer, name, [tensor], shape, _NHWC, grid, **options)


def nearest(writer: Writer, rank: int, upsample: Callable[[Tensor], Tensor], x: Value, shape: Shape) -> Value:
    """From a pixel's centre LiteRT finds the exact neighbour. torch's float32 positions may miss it."""
    expected = indices = torch.arange(math.prod(x.shape[-rank:])).float().view(1, 1, *x.shape[-rank:])
    for dim in range(-rank, 0):
        expected = expected.repeat_interleave(shape[dim] // x.shape[dim], dim)
    if not torch.equal(upsample(indices), expected):
        raise Unwritable(
            'LiteRT would pick other neighbours. Upsample by a whole factor, with mode="nearest-exact"'
        )
    return resize(
        writer, "RESIZE_NEAREST_NEIGHBOR", rank, x, shape, alignCorners=False, halfPixelCenters=True
    )


def resize(writer: Writer, name: str, rank: int, x: Value, shape: Shape, **options: bool) -> Value:
    x, size = writer.reshaped(x, _as_image(x.shape, rank)), _as_image(shape, rank)
    inputs = [writer.tensor(x, _NHWC), writer.integers(size[2:])]
    return writer.reshaped(writer.op(name, inputs, size, _NHWC, x.grid, **options), shape)
