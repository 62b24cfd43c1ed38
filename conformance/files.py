"""Runs an exported file on the real runtimes. Each takes and gives arrays as the file has them."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from tflite_micro.python.tflite_micro import runtime
from torch import Tensor

_ARENA = 64 << 20


def _litert(resolver: Any, path: Path, inputs: Sequence[Tensor]) -> list[Tensor]:
    interpreter = Interpreter(
        model_content=path.read_bytes(), experimental_op_resolver_type=resolver, num_threads=1
    )
    interpreter.allocate_tensors()
    for details, x in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(details["index"], x.contiguous().numpy())
    interpreter.invoke()
    return [
        torch.from_numpy(interpreter.get_tensor(each["index"])) for each in interpreter.get_output_details()
    ]


def _micro(path: Path, inputs: Sequence[Tensor]) -> list[Tensor]:
    interpreter = runtime.Interpreter.from_bytes(path.read_bytes(), arena_size=_ARENA)
    for index, x in enumerate(inputs):
        interpreter.set_input(x.contiguous().numpy(), index)
    interpreter.invoke()
    return [
        torch.tensor(interpreter.get_output(index)) for index in range(len(read(path).subgraphs[0].outputs))
    ]


TFLITE: dict[str, Callable[[Path, Sequence[Tensor]], list[Tensor]]] = {
    "tflite_micro": _micro,
    "litert_reference": partial(_litert, OpResolverType.BUILTIN_REF),
    "xnnpack": partial(_litert, OpResolverType.AUTO),
}


def read(path: Path) -> Any:
    return schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)


def operators(path: Path) -> list[str]:
    model, names = (
        read(path),
        {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()},
    )
    return [names[model.operatorCodes[op.opcodeIndex].builtinCode] for op in model.subgraphs[0].operators]


def float_tensors(path: Path) -> list[bytes]:
    return [each.name for each in read(path).subgraphs[0].tensors if each.type == schema.TensorType.FLOAT32]


def run_onnx(path: Path, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The model as onnxruntime has optimized it is left beside the file, with the suffix .fused."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.optimized_model_filepath = str(path.with_suffix(".fused"))
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(y) for y in session.run(None, feed)]


def float_nodes(path: Path) -> list[str]:
    """The ops that read a dequantized tensor, once `run_onnx` has optimized the file.

    A QuantizeLinear does not count: right after a DequantizeLinear, it is how onnxruntime changes a scale.
    """
    nodes = onnx.load(path.with_suffix(".fused"), format="protobuf").graph.node
    floats = {name for node in nodes if node.op_type == "DequantizeLinear" for name in node.output}
    return [
        node.op_type for node in nodes if floats.intersection(node.input) and node.op_type != "QuantizeLinear"
    ]


def as_nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1) if x.dim() == 4 else x


def assert_equal(results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    assert [y.shape for y in results] == [y.shape for y in expected]
    differing = [int((y != wanted).sum()) for y, wanted in zip(results, expected, strict=True)]
    assert not any(differing), f"of {expected[0].numel()} values, these many differ: {differing}"
