"""Writes a finalized model as an ONNX file."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from qk._capture.examples import Example, examples_to_try
from qk._files import replacing
from qk._text import first_few
from qk._torch import pytree
from qk.deploy.eager import DequantizeWeight
from qk.deploy.export.onnx_forms import EagerWeight, onnx_form, share_grids
from qk.deploy.export.onnx_mending import mending
from qk.deploy.extras import require
from qk.deploy.program import IntegerProgram
from qk.deploy.quantizers import why_not_per_tensor
from qk.deploy.simulator import assemble
from qk.quantization.spec import FakeQuantizeImplBase
from qk.quantization.spec._formats import FormatQuantizer

_OPSET = 22  # 21 has int16 and blocks, but sizes the result of pooling with ceil_mode wrongly


def expect_expressible(quantizers: Sequence[FakeQuantizeImplBase]) -> None:
    """Weights are stored already rounded, so only an activation's rounding must be QuantizeLinear's."""
    for quantizer in quantizers:
        if isinstance(quantizer, FormatQuantizer):
            raise ValueError(
                f"export_onnx writes only integers with zero points, but {quantizer.name} is {quantizer.spec}"
            )
    activations = [quantizer for quantizer in quantizers if not quantizer.is_weight]
    for quantizer in activations:
        if (rounding := quantizer._step.format.rounding) != "half_even":
            raise ValueError(f"ONNX's QuantizeLinear cannot stand for {quantizer.name}: it rounds {rounding}")
    if multiplying := [quantizer.name for quantizer in activations if not quantizer._step.format.divide]:
        warnings.warn(
            "ONNX's QuantizeLinear divides by the scale, so with divide=False a value near a tie may land "
            f"one step away in {first_few(multiplying)}",
            stacklevel=4,
        )


def from_program(program: IntegerProgram) -> nn.Module:
    """It uses the program up."""
    share_grids(model := assemble(program, lambda op: onnx_form(op.cpu())))
    return model


def from_eager(finalized: nn.Module) -> nn.Module:
    """It uses the model up. Its quantizers export themselves."""
    for module in list(finalized.cpu().modules()):
        if isinstance(module, ParametrizationList) and isinstance(module[0], DequantizeWeight):
            module[0] = EagerWeight(module[0], module.original)
    return finalized


def write(
    model: nn.Module, example: tuple[Any, ...], dynamic_shapes: Any, path: str | os.PathLike[str]
) -> None:
    for package in ("onnx", "onnxscript"):
        require(package, "export_onnx")
    from qk.deploy.export import onnx_passes

    for module in model.modules():
        if isinstance(module, FakeQuantizeImplBase) and (module.is_dynamic or not module.is_standard):
            raise ValueError(
                f"ONNX's QuantizeLinear cannot stand for {module.name}: {why_not_per_tensor(module)}"
            )
    path = Path(path).resolve()
    if path.is_dir() or not path.parent.is_dir():
        raise OSError(f"cannot write {path}: it must be a file in a folder that exists")

    program = _trace(model.cpu().eval(), example, dynamic_shapes)
    if dynamic_shapes is None:
        _name_batch(program)
    onnx_passes.adapt(program.model)
    with replacing(path) as new:
        program.save(new)  # past 2 GB, the weights come in a second file


def _trace(model: nn.Module, example: tuple[Any, ...], dynamic_shapes: Any) -> Any:
    example = pytree.tree_map_only(Tensor, Tensor.cpu, example)
    *preferred, last = examples_to_try(model, example, dynamic_shapes)
    for each in preferred:
        with suppress(torch.onnx.OnnxExporterError):  # the model may take only the example's batch size
            return _export(model, each)
    return _export(model, last)


@torch.no_grad()
def _export(model: nn.Module, example: Example) -> Any:
    options: Any = {"opset_version": _OPSET, "dynamo": True, "verbose": False}
    with mending(model):  # the exporter takes a last dict for the keyword arguments
        return torch.onnx.export(
            model, (*example.inputs, {}), dynamic_shapes=example.dynamic_shapes, **options
        )


def _name_batch(program: Any) -> None:
    graph = program.model.graph
    ends = [value for value in (*graph.inputs, *graph.outputs) if value.shape]
    batch = ends[0].shape[0] if ends else None
    if isinstance(batch, int):
        warnings.warn(f"the model fixes its batch size, so the file takes only {batch}", stacklevel=5)
        return
    for value in ends:
        value.shape = type(value.shape)(["batch" if size == batch else size for size in value.shape])
