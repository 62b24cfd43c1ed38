"""Goes through an integer program, running each op for its shapes and writing it to the file."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from qk import _torch, deploy
from qk._capture.aten import canonical
from qk.deploy.export.tflite import activations, moves, windows
from qk.deploy.export.tflite.caveats import caveat_of
from qk.deploy.export.tflite.layout import Unwritable, Value, Writer, channels_last, plain
from qk.deploy.ops import Binary
from qk.deploy.program import Instruction, IntegerProgram, Reference
from qk.quantization._op_schemas import CONCATENATING


def convert(program: IntegerProgram, inputs: Sequence[Tensor], float_io: bool) -> bytes:
    converter = _Converter(program, inputs, float_io)
    for instruction in program.instructions:
        try:
            converter.add(instruction)
        except Unwritable as error:
            raise ValueError(f"export_tflite cannot write {instruction.name.lstrip('%')}: {error}") from None
    return converter.finish()


def _order_at_ends(shape: Sequence[int]) -> tuple[int, ...]:
    return channels_last(4) if len(shape) == 4 else plain(len(shape))


class _Converter:
    def __init__(self, program: IntegerProgram, inputs: Sequence[Tensor], float_io: bool) -> None:
        self._program, self._float_io, self._writer = program, float_io, Writer()
        self._results: dict[str, Any] = dict(zip(program.inputs, inputs, strict=True)) | program.constants
        self._values: dict[str, Any] = {}  # for each result that is a tensor, or several
        self._inputs: dict[str, Value] = {}
        for name, x in zip(program.inputs, inputs, strict=True) if float_io else ():
            self._inputs[name] = self._values[name] = self._writer.new(x.shape, _order_at_ends(x.shape), None)

    def add(self, instruction: Instruction) -> None:
        op, self._writer.name = instruction.op, instruction.name.lstrip("%")
        args, kwargs = self._resolved((instruction.args, instruction.kwargs), self._results)
        self._results[instruction.name] = result = op(*args, **kwargs)
        values = self._resolved(instruction.args, self._values)
        if isinstance(op, deploy.QuantizeActivation):
            value = self._quantize(op, instruction.args[0].name, result)
        elif isinstance(op, nn.Module):
            _expect_one_type(op)
            value = self._module(op, values, arguments := self._arguments(op, args, kwargs), result)
            if caveat := caveat_of(op, arguments, result):
                warnings.warn(f"{self._writer.name}: {caveat}", stacklevel=7)
        elif op is operator.getitem and isinstance(values[0], list):
            value = values[0][args[1]]
        elif not any(isinstance(each, Tensor) for each in _torch.pytree.tree_leaves(result)):
            return  # a size, or arithmetic on sizes
        elif (name := canonical(op.__name__.partition(".")[0])) in CONCATENATING:
            value = self._concatenate(name, values[0], [*args[1:], kwargs.get("dim", 0)][0], result.shape)
        elif values and isinstance(values[0], Value):
            value = moves.move(self._writer, name, values[0], lambda x: op(x, *args[1:], **kwargs))
        else:
            raise Unwritable(f"qk does not write {name} to a .tflite file. Move it out of the model")
        self._values[instruction.name] = value

    def finish(self) -> bytes:
        self._writer.name = "output"
        outputs = self._resolved(self._program.outputs, self._values)
        idle = [
            f"input {index}" for index, name in enumerate(self._program.inputs) if name not in self._inputs
        ]
        idle += (f"output {index}" for index, value in enumerate(outputs) if not isinstance(value, Value))
        if idle:
            raise ValueError(
                f"export_tflite cannot write {idle[0]}, which is no tensor that a quantized op uses. "
                "Take it out of the model's forward"
            )
        tensors = [self._writer.tensor(value, _order_at_ends(value.shape)) for value in outputs]
        inputs = [
            self._writer.tensor(value := self._inputs[name], value.order) for name in self._program.inputs
        ]
        return self._writer.file.pack(inputs, tensors)

    def _resolved(self, arguments: Any, table: dict[str, Any]) -> Any:
        return fx.node.map_aggregate(
            arguments, lambda a: table.get(a.name) if isinstance(a, Reference) else a
        )

    def _quantize(self, op: deploy.QuantizeActivation, source: str, result: Tensor) -> Value:
        writer, x = self._writer, self._values.get(source)
        if x is not None and self._float_io:
            return activations.clamped(
                writer, writer.op("QUANTIZE", [writer.tensor(x, x.order)], x.shape, x.order, op.output_grid)
            )
        if source in self._inputs or source not in self._program.inputs:
            raise Unwritable("an integer input must go straight to one quantizer. Pass float_io=True")
        writer.name = "input"
        self._inputs[source] = writer.new(result.shape, _order_at_ends(result.shape), op.output_grid)
        return activations.clamped(writer, self._inputs[source])

    def _arguments(self, op: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
        """By name, for the ATen op of a Selection."""
        if not isinstance(op, deploy.Selection):
            return {}
        declared = _torch.schema_of(getattr(getattr(torch.ops.aten, op.op), op.overload)).arguments
        defaults = {each.name: each.default_value for each in declared}
        return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)

    def _module(self, op: Any, values: Any, arguments: dict[str, Any], result: Any) -> Any:
        writer = self._writer
        if isinstance(op, deploy.Constant):
            return Value(None, tuple(result.shape), plain(result.dim()), op.output_grid, result)
        x: Value = values[0]
        if isinstance(op, deploy.Selection):
            return self._select(op, arguments, x, result)
        if isinstance(op, deploy.IntegerLayer):
            return (windows.linear if op.op.kind == "linear" else windows.convolution)(
                writer, op, x, result.shape
            )
        if isinstance(op, Binary):
            return self._binary(op, values, result.shape)
        if isinstance(op, deploy.Table):
            return activations.table(writer, op, x)
        if isinstance(op, deploy.Softmax):
            return activations.softmax(writer, op, x)
        if isinstance(op, deploy.AveragePool):
            return windows.average_pool(writer, op, x, result.shape)
        if isinstance(op, deploy.Resize):
            options = {"alignCorners": op.align_corners, "halfPixelCenters": not op.align_corners}
            return windows.resize(writer, "RESIZE_BILINEAR", 2, x, result.shape, **options)
        if isinstance(op, deploy.Mean):
            return activations.clamped(writer, self._reduce("MEAN", x, op.dims, op.keepdim, op.output_grid))
        if isinstance(op, deploy.Rescale):
            x = writer.op("QUANTIZE", [writer.tensor(x, x.order)], x.shape, x.order, op.output_grid)
            return activations.clamped(writer, x)
        if isinstance(op, deploy.DequantizeActivation):
            order = _order_at_ends(x.shape)
            return (
                writer.op("DEQUANTIZE", [writer.tensor(x, order)], x.shape, order, None)
                if self._float_io
                else x
            )
        raise Unwritable(
            "it has more than one scale. Prepare the model with QuantizerConfig.presets.litert()"
        )

    def _binary(self, op: Binary, operands: list[Value], shape: Sequence[int]) -> Value:
        writer, name = self._writer, type(op).__name__.upper()
        operands = [writer.reshaped(x, [*[1] * (len(shape) - len(x.shape)), *x.shape]) for x in operands]
        order, options = moves.leading(operands).order, {} if name == "MUL" else {"potScaleInt16": False}
        inputs = [writer.tensor(x, order) for x in operands]
        return activations.fused(writer, name, inputs, shape, order, op.output_grid, **options)

    def _reduce(self, name: str, x: Value, dims: Sequence[int], keepdim: bool, grid: Any) -> Value:
        writer, dims = self._writer, [dim % len(x.shape) for dim in dims]
        kept = [dim for dim in range(len(x.shape)) if keepdim or dim not in dims]
        shape = [1 if dim in dims else x.shape[dim] for dim in kept]
        inputs = [writer.tensor(x, x.order), writer.integers(sorted(map(x.order.index, dims)))]
        order = tuple(kept.index(dim) for dim in x.order if dim in kept)
        return writer.op(name, inputs, shape, order, grid, keepDims=keepdim)

    def _select(self, op: deploy.Selection, arguments: dict[str, Any], x: Value, result: Any) -> Any:
        writer, name = self._writer, op.op
        if name.startswith(("max_pool", "adaptive_max_pool")) and "indices" not in name:
            shape = (result if isinstance(result, Tensor) else result[0]).shape
            pooled = windows.max_pool(writer, int(name[-2]), arguments, x, shape)
            return pooled if isinstance(result, Tensor) else [pooled, None]
        if "upsample_nearest" in name:
            _, *sizes = arguments.values()
            return windows.nearest(writer, int(name[-2]), lambda y: op._in_float(y, *sizes), x, result.shape)
        if name == "pad" and arguments["mode"] in ("constant", "reflect"):
            pads = list(zip(arguments["pad"][::2], arguments["pad"][1::2], strict=True))[::-1]
            return moves.padded(writer, x, pads, "reflect" if arguments["mode"] == "reflect" else None)
        if "shuffle" in name:
            _, factor = arguments.values()
            return moves.shuffled(writer, name, x, factor, result.shape)
        if name == "amax":
            return self._reduce(
                "REDUCE_MAX", x, arguments["dim"] or plain(len(x.shape)), arguments["keepdim"], x.grid
            )
        raise Unwritable(
            f"qk does not write {name} with these arguments to a .tflite file. Move it out of the model"
        )

    def _concatenate(self, name: str, parts: list[Value], dim: int, shape: Sequence[int]) -> Value:
        if name not in ("cat", "stack"):
            raise Unwritable(f"qk does not write {name} to a .tflite file. Use cat")
        if name == "stack":
            one = [1 if each == dim % len(shape) else size for each, size in enumerate(shape)]
            parts = [self._writer.reshaped(part, one) for part in parts]
        return moves.concatenated(self._writer, parts, dim, shape)


def _expect_one_type(op: nn.Module) -> None:
    grids = [getattr(op, f"{role}_grid", None) for role in ("input", "other", "output")]
    if len({grid.dtype for grid in grids if grid}) > 1 and not isinstance(op, deploy.Rescale):
        raise Unwritable(
            "LiteRT's ops take and give one type. Prepare the model with QuantizerConfig.presets.litert(), "
            "and give all activations one dtype"
        )
