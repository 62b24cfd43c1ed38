"""From a prepared model to the one that is deployed. docs/integer-model.md is the reference.

`lowering` rebuilds a prepared graph from the integer modules of `layers`, `elementwise` and `pooling`.
`compare` measures the result against the fake-quant model, and `export` writes it in the form of `qdq`.
"""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import nn

from qk._targets import resolve
from qk.quantization import _eager
from qk.quantization._graph.module import PreparedGraph
from qk.quantization._integer import export
from qk.quantization._integer.compare import compare_models
from qk.quantization._integer.layers import IntegerLayer
from qk.quantization._integer.lowering import Lowering
from qk.quantization._integer.probes import Finalized, as_deployed, eager_probes
from qk.quantization._integer.quantizers import frozen_copy
from qk.quantization._integer.report import Comparison
from qk.quantization._placement import Placement

__all__ = ["Comparison", "IntegerLayer", "compare", "export_onnx", "finalize"]


def finalize(placement: Placement, target: str) -> nn.Module:
    return _finalize(placement, _checked(target)).model


def compare(placement: Placement, inputs: Any, target: str) -> Comparison:
    target = _checked(target)
    finalized = _finalize(placement, target)
    return compare_models(as_deployed(frozen_copy(placement.model)), finalized, inputs, target)


def export_onnx(
    placement: Placement, example: tuple[Any, ...], path: str | os.PathLike[str], dynamic_shapes: Any = None
) -> None:
    export.write(_finalize(placement, "onnxruntime").model, example, dynamic_shapes, path)


def _checked(target: str) -> str:
    try:
        resolve(str(target), None, None)
    except RuntimeError as error:
        raise ValueError(str(error).removeprefix("qk.requant: ")) from None
    return target.lower()


@torch.inference_mode(False)  # or no state could be loaded into the result
@torch.no_grad()
def _finalize(placement: Placement, target: str) -> Finalized:
    if isinstance(placement.model, PreparedGraph):
        # Autocast would round a weight that the graph computes, as weight_norm does.
        with torch.autocast(placement.model.get_buffer("_qk_anchor").device.type, enabled=False):
            return Lowering(frozen_copy(placement.model), target).run()
    float_ops = {"every op": "eager mode stores integers, but computes in float"}
    return Finalized(_eager.finalize(placement), eager_probes(placement), float_ops)
