"""The Quantizer's `finalize`, `compare` and `export_onnx`."""

from __future__ import annotations

import os
from typing import Any

from torch import nn

from qk._capture import TrainableGraph
from qk._capture.attributes import copy_attributes
from qk.deploy import eager
from qk.deploy.checks import refuse_rounded_masks
from qk.deploy.compare import compare_models
from qk.deploy.export import onnx, tflite
from qk.deploy.lowering import lower
from qk.deploy.quantizers import frozen_copy
from qk.deploy.report import Comparison
from qk.deploy.runtimes import Runtime, runtime_for
from qk.deploy.simulator import simulate
from qk.quantization._progress import Progress
from qk.quantization._running import is_sharded


def finalize(progress: Progress, target: str | Runtime) -> nn.Module:
    prepared, runtime = progress.placement.model, runtime_for(target)
    if is_sharded(prepared):
        raise ValueError(
            "finalize() cannot copy a sharded model. Load its full state_dict into an unsharded one that was "
            "prepared with the same config, or use export_compressed_tensors()"
        )
    if not isinstance(prepared, TrainableGraph):
        return eager.finalize(progress)
    result = simulate(lower(prepared, runtime))
    copy_attributes(prepared, result, progress.placement.preserved)
    if progress.placement.version > 1:
        result.register_load_state_dict_pre_hook(refuse_rounded_masks)
    return result.eval().requires_grad_(False)


def compare(progress: Progress, inputs: Any, target: str | Runtime) -> Comparison:
    prepared, runtime = progress.placement.model, runtime_for(target)
    reference: nn.Module
    if isinstance(prepared, TrainableGraph):
        program = lower(prepared, runtime)
        probes = {each.name: (each.name, each._probe) for each in program.instructions if each._probe}
        # It must run the very graph that was lowered, whose calls the probes count.
        reference, result, float_ops = frozen_copy(prepared).deployed(), simulate(program), program.float_ops
    else:
        reference, result, probes = (
            frozen_copy(prepared),
            eager.finalize(progress),
            eager.probes(progress.placement),
        )
        float_ops = {"every op": "eager mode stores integers, but computes in float"}
    return compare_models(reference, result, probes, float_ops, inputs, runtime.name)


def export_onnx(
    progress: Progress, example: tuple[Any, ...], path: str | os.PathLike[str], dynamic_shapes: Any
) -> None:
    prepared = progress.placement.model
    onnx.expect_expressible([site.quantizer for site in progress.placement.sites])
    if isinstance(prepared, TrainableGraph):
        model = onnx.from_program(lower(prepared, "onnxruntime"))
    else:
        model = onnx.from_eager(eager.finalize(progress))
    onnx.write(model, example, dynamic_shapes, path)


def export_tflite(
    progress: Progress,
    example: tuple[Any, ...],
    path: str | os.PathLike[str],
    batch_size: int,
    float_io: bool,
) -> None:
    if not isinstance(prepared := progress.placement.model, TrainableGraph):
        raise ValueError(
            "export_tflite needs graph mode. Prepare the model with QuantizerConfig.presets.litert()"
        )
    tflite.write(lower(prepared, "tflite_micro"), example, path, batch_size, float_io)
