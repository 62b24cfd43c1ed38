"""Clamps, which LiteRT fuses into the operator before them if it can, and the other activations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from qk.deploy.export.tflite.layout import Order, Unwritable, Value, Writer
from qk.deploy.grid import Grid
from qk.deploy.ops import Softmax, Table

_FUSED = [(-math.inf, math.inf), (0, math.inf), (-1, 1), (0, 6)]  # by the schema's code for each
_TABLES = {"sigmoid": "LOGISTIC", "tanh": "TANH", "hardswish": "HARD_SWISH", "leaky_relu": "LEAKY_RELU"}


def fused(
    writer: Writer,
    op: str,
    inputs: Sequence[int],
    shape: Sequence[int],
    order: Order,
    grid: Grid | None,
    **options: Any,
) -> Value:
    """An operator whose result is within the grid's bounds."""
    if grid is None:
        raise Unwritable(
            "its output has no quantizer. Prepare the model with QuantizerConfig.presets.litert()"
        )
    code = next((code for code, ends in enumerate(_FUSED) if _gives_bounds(ends, grid)), None)
    result = writer.op(op, inputs, shape, order, grid, fusedActivationFunction=code or 0, **options)
    return clamped(writer, result) if code is None else result


def _gives_bounds(ends: tuple[float, float], grid: Grid) -> bool:
    """However a kernel rounds the ends, which they do not all do alike."""
    limits, steps = (
        torch.iinfo(grid.dtype),
        torch.tensor(ends).double() / float(grid.scale) + int(grid.zero_point),
    )
    codes = ((steps + error).clamp(limits.min, limits.max).round().tolist() for error in (-0.01, 0.01))
    return all(each == [grid.quant_min, grid.quant_max] for each in codes)


def clamped(writer: Writer, x: Value) -> Value:
    grid = x.grid
    assert grid is not None
    limits = torch.iinfo(grid.dtype)
    for op, bound, limit in (
        ("MAXIMUM", grid.quant_min, limits.min),
        ("MINIMUM", grid.quant_max, limits.max),
    ):
        if bound != limit:
            x = writer.op(op, [writer.tensor(x, x.order), writer.code(bound, grid)], x.shape, x.order, grid)
    return x


def table(writer: Writer, op: Table, x: Value) -> Value:
    if op.function in ("sigmoid", "tanh"):
        _expect_fixed(op.function, op.output_grid)
    if op.function == "hardswish" and (
        op.input_grid.dtype != torch.int8 or op.input_grid.scale >= 128 * op.output_grid.scale
    ):
        raise Unwritable(
            "LiteRT's hardswish takes int8, with at most 128 times its output's scale. Use x * hardsigmoid(x)"
        )
    options = {"alpha": op.slope} if op.function == "leaky_relu" else {}
    inputs = [writer.tensor(x, x.order)]
    return clamped(
        writer, writer.op(_TABLES[op.function], inputs, x.shape, x.order, op.output_grid, **options)
    )


def softmax(writer: Writer, op: Softmax, x: Value) -> Value:
    _expect_fixed("softmax", op.output_grid)
    dim = op.dim % len(x.shape)
    order = (*(each for each in x.order if each != dim), dim)
    return clamped(
        writer, writer.op("SOFTMAX", [writer.tensor(x, order)], x.shape, order, op.output_grid, beta=1.0)
    )


def _expect_fixed(function: str, grid: Grid) -> None:
    scale, zero_point = (
        (2**-15, 0) if grid.dtype == torch.int16 else (2**-7, 0) if function == "tanh" else (2**-8, -128)
    )
    if not grid._has_steps(scale, zero_point):
        raise Unwritable(
            f"LiteRT's {function} gives steps of 1/{1 / scale:.0f}, with a zero point of {zero_point}. "
            "Prepare the model with QuantizerConfig.presets.litert()"
        )
