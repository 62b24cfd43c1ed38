"""Edits to the exported graph, without which onnxruntime would run another model, or none."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

_NARROW = {ir.DataType.INT8: (ir.DataType.INT4, -8), ir.DataType.UINT8: (ir.DataType.UINT4, 0)}


def adapt(model: Any) -> None:
    graph, claimed = model.graph, set[Any]()
    for layer in [node for node in graph if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")]:
        if layer.inputs[1].is_initializer() or layer.op_type == "ConvTranspose":
            _keep_float(layer)
        _unshare_weight(layer, claimed)
    for index, output in enumerate(graph.outputs):  # the exporter names them after its own nodes
        output.name = "output" if len(graph.outputs) == 1 else f"output_{index}"
    common.RemoveUnusedNodesPass()(model)
    for node in [node for node in graph if node.op_type == "DequantizeLinear"]:
        _store_in_4_bits(node)
    common.NameFixPass()(model)
    common.ClearMetadataAndDocStringPass()(model)  # the exporter notes the source's path at each node


def _keep_float(layer: Any) -> None:
    """onnxruntime rounds a float weight or bias between quantizers. A Clip with no bounds hides the layer."""
    _feed(layer, 0, ir.node("Clip", layer.inputs[:1]))


def _unshare_weight(layer: Any, claimed: set[Any]) -> None:
    """Gives the layer its own weight and zero point, where the exporter has merged equal constants.

    onnxruntime's `session.x64quantprecision` rewrites both, and cannot load a file that shares either.
    """

    def private(constant: Any) -> Any:
        if constant in claimed:
            name = f"{constant.name}.{layer.name}"
            constant = ir.val(name, const_value=ir.tensor(constant.const_value.numpy(), name=name))
            layer.graph.register_initializer(constant)
        claimed.add(constant)
        return constant

    source = layer.inputs[1].producer()
    if source and source.op_type == "DequantizeLinear" and all(x.is_initializer() for x in source.inputs):
        weight, scale, zero_point = source.inputs
        _feed(
            layer,
            1,
            ir.node(source.op_type, [private(weight), scale, private(zero_point)], source.attributes),
        )


def _store_in_4_bits(dequantize: Any) -> None:
    """If its weight fits. onnxruntime folds the Cast as it loads the file, so the layer still fuses."""
    if not (weight := dequantize.inputs[0]).is_initializer() or len(weight.shape) < 2:
        return
    values = weight.const_value.numpy()
    narrow, low = _NARROW.get(weight.dtype, (None, 0))
    if narrow and values.size and low <= values.min() and values.max() < low + 16:
        cast = ir.node("Cast", [weight], {"to": int(weight.dtype)}, name=f"{weight.name}.bytes")
        cast.outputs[0].name, readers = cast.name, [use for use in weight.uses() if use.node is not cast]
        weight.const_value, weight.dtype = ir.tensor(values.astype(narrow.numpy()), name=weight.name), narrow
        dequantize.graph.insert_before(dequantize.graph[0], cast)
        for reader, index in readers:
            reader.replace_input_with(index, cast.outputs[0])


def _feed(layer: Any, index: int, source: Any) -> None:
    source.name = source.outputs[0].name = f"{layer.name}.input_{index}"
    layer.graph.insert_before(layer, source)
    layer.replace_input_with(index, source.outputs[0])
