"""Writes a finalized model as an ONNX file."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.utils import _pytree as pytree

from qk.quantization._graph.convention import TensorInput
from qk.quantization._graph.module import GraphModel
from qk.quantization._integer import qdq
from qk.quantization._integer.extras import require
from qk.quantization._integer.quantizers import why_not_per_tensor
from qk.quantization.spec import FakeQuantizeImplBase


def write(model: nn.Module, example: tuple[Any, ...], path: str | os.PathLike[str]) -> None:
    """It uses the model up."""
    for package in ("onnx", "onnxscript"):
        require(package, "export_onnx", "onnx")
    for module in model.modules():
        if isinstance(module, FakeQuantizeImplBase) and (module.is_dynamic or not module.is_standard):
            raise ValueError(
                f"ONNX's QuantizeLinear cannot stand for {module.name}: {why_not_per_tensor(module)}"
            )
    path = Path(path).resolve()
    if path.is_dir() or not path.parent.is_dir():
        raise OSError(f"cannot write {path}: it must be a file in a folder that exists")

    program = _trace(qdq.rewrite(model.cpu()).eval(), example)
    # The exporter notes the source's paths and lines at each node.
    require("onnx_ir.passes.common", "export_onnx", "onnx").ClearMetadataAndDocStringPass()(program.model)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        program.save(Path(folder, path.name))
        # Past 2 GB, the weights come in a second file. The model goes last, so that it never lacks them.
        for file in sorted(Path(folder).iterdir(), key=lambda file: file.name == path.name):
            file.replace(path.parent / file.name)


def _trace(model: nn.Module, example: tuple[Any, ...]) -> Any:
    leaves, tree = pytree.tree_flatten(example)
    positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    shapes = torch.export.ShapesCollection()
    for i, dims in zip(positions, _dynamic_dims(model, [leaves[i] for i in positions]), strict=True):
        # The exporter would take a size of 1 for a constant.
        repeats = [2 if dim in dims and size == 1 else 1 for dim, size in enumerate(leaves[i].shape)]
        leaves[i] = leaves[i].cpu().repeat(repeats)
        shapes[leaves[i]] = dict.fromkeys(dims, Dim.AUTO)
    example = pytree.tree_unflatten(leaves, tree)

    with torch.no_grad():
        program: Any = torch.onnx.export(
            model,
            example,
            dynamic_shapes=shapes.dynamic_shapes(model, example),
            opset_version=qdq.OPSET,
            dynamo=True,
            verbose=False,
        )
    return program


def _dynamic_dims(model: nn.Module, tensors: list[Tensor]) -> list[list[int]]:
    """Those that the prepared graph left free, or else each input's first."""
    if not isinstance(model, GraphModel):
        return [[0] if tensor.dim() else [] for tensor in tensors]
    shapes = [each.shape for each in model.convention.inputs if isinstance(each, TensorInput)]
    return [[dim for dim, size in enumerate(shape) if size is None] for shape in shapes]
