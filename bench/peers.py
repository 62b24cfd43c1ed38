"""Other people's kernels for a workload, each called as directly as it can be."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fbgemm_kernels
from contest import CAST, FLOOR, Contender, Contest
from workload import RATIO, SCALE, ZERO_POINT, Workload

INT8 = (-128, 127)


def _to_int8(x: Tensor, factor: Tensor, zero_point: Tensor, _: torch.dtype) -> Tensor:
    return (x.float() * factor).round_().add_(zero_point).clamp_(*INT8).to(torch.int8)


def _dequantize(x: Tensor, scale: Tensor, zero_point: Tensor, dtype: torch.dtype) -> Tensor:
    return x.float().sub_(zero_point).mul_(scale).to(dtype)


def _fake_quantize(x: Tensor, scale: Tensor, zero_point: Tensor, dtype: torch.dtype) -> Tensor:
    level = (x.float() * (1 / scale)).round_().add_(zero_point).clamp_(*INT8)
    return level.sub_(zero_point).mul_(scale).to(dtype)


def _in_plain_torch(w: Workload, transform: Callable[..., Callable[..., Tensor]] = lambda f: f) -> Contender:
    formula = {"dequant": _dequantize, "fake_quant": _fake_quantize}.get(w.row.op, _to_int8)
    x, factor, zero_point = w.x, 1 / w.scale if w.row.op == "quant" else w.scale, w.zero_point.float()
    if w.layout.group:
        x, factor, zero_point = x.view(-1, w.layout.group), factor.view(-1, 1), zero_point.view(-1, 1)
    return partial(transform(formula), x, factor, zero_point, w.row.dtype)


def compiled(w: Workload) -> Contender:
    torch.compiler.reset()
    return _in_plain_torch(w, partial(torch.compile, dynamic=False, fullgraph=True))


def aten(w: Workload) -> Contender:
    """Its own kernel where it has one. Groups go in as the channels of a reshaped tensor."""
    x, axis = (w.x.view(-1, w.layout.group), 0) if w.layout.group else (w.x, w.layout.axis)
    scale, zero_point = w.scale.flatten(), w.zero_point.flatten()
    if w.row.op == "fake_quant":
        if axis is None:
            return partial(torch.fake_quantize_per_tensor_affine, x, w.scale, w.zero_point, *INT8)
        return partial(torch.fake_quantize_per_channel_affine, x, scale, zero_point, axis, *INT8)
    if w.row.op == "requant" or w.row.dtype != torch.float32 or x.is_cuda:
        return _in_plain_torch(w)
    parameters = (SCALE, ZERO_POINT) if axis is None else (scale.double(), zero_point.long(), axis)
    if w.row.op == "quant":
        quantize: Any = torch.quantize_per_tensor if axis is None else torch.quantize_per_channel
        return partial(quantize, x, *parameters, torch.qint8)
    wrap: Any = (
        torch._make_per_tensor_quantized_tensor if axis is None else torch._make_per_channel_quantized_tensor
    )
    return wrap(x, *parameters).dequantize  # type: ignore[no-any-return]


def torchao(w: Workload) -> Contender:
    from torchao.quantization import quant_primitives as ao

    arguments = (w.x.contiguous(), w.layout.block, w.scale, w.zero_point, torch.int8)
    if w.row.op == "dequant":
        return partial(ao.dequantize_affine, *arguments, output_dtype=w.row.dtype)
    return partial(ao.quantize_affine if w.row.op == "quant" else ao._fake_quantize_affine, *arguments)


def fbgemm(w: Workload) -> Contender:
    if w.row.op == "requant":
        return fbgemm_kernels.requantize(w.x, RATIO, ZERO_POINT, reuse=w.row.out)
    return fbgemm_kernels.fake_quantize(w.x, SCALE, ZERO_POINT)


def onnxruntime(w: Workload) -> Contender:
    """QuantizeLinear or DequantizeLinear, between float32 and int8. It reuses its output's memory."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    quantizes, layout = w.row.op == "quant", w.layout
    source, result = (TensorProto.FLOAT, TensorProto.INT8)[:: 1 if quantizes else -1]
    options: Any = {"axis": -1, "block_size": layout.group} if layout.group else {"axis": layout.axis or 0}
    parameters = {"scale": w.scale, "zero_point": w.zero_point.char()}
    graph = helper.make_graph(
        [
            helper.make_node(
                "QuantizeLinear" if quantizes else "DequantizeLinear", ["x", *parameters], ["y"], **options
            )
        ],
        w.row.op,
        [helper.make_tensor_value_info("x", source, layout.shape)],
        [helper.make_tensor_value_info("y", result, layout.shape)],
        [
            numpy_helper.from_array((p if layout.group else p.squeeze()).numpy(), name)
            for name, p in parameters.items()
        ],
    )
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return partial(
        onnxruntime.InferenceSession(model.SerializeToString(), settings).run, None, {"x": w.x.numpy()}
    )


def _peers_for(w: Workload, compile: bool) -> dict[str, Contender]:
    """All that can do the job. Compiling takes seconds, so a row may do without."""
    row = w.row
    plain = w.x.is_cpu and row.layout.per_tensor and row.dtype == torch.float32 and row.threads == 1
    able = {
        "ATen": (aten, not row.out),
        "torch.compile": (compiled, compile and not row.out),
        "torchao": (torchao, not row.out and row.op != "requant"),
        "FBGEMM": (fbgemm, fbgemm_kernels.AVAILABLE and plain and row.op in ("requant", "fake_quant")),
        "onnxruntime": (onnxruntime, row.out and row.op != "requant"),
    }
    return {name: make(w) for name, (make, applies) in able.items() if applies}


def contest_for(
    w: Workload,
    targets: dict[str, float] | None = None,
    baselines: dict[str, Contender] | None = None,
    *,
    compile: bool = True,
) -> Contest:
    """qk against the floor and every peer. A target for a peer that cannot run here is dropped."""
    peers, baselines = _peers_for(w, compile), {FLOOR: w.floor(), **(baselines or {})}
    if CAST in (targets or {}):
        baselines[CAST] = w.cast()
    targets = {name: limit for name, limit in (targets or {}).items() if name in {**peers, **baselines}}
    step = 1.0 if w.row.op in ("requant", "quant") else 2 * SCALE  # bfloat16 may round a step upwards
    return Contest(w.qk(), peers, baselines, targets, step=step, bytes_moved=w.bytes_moved)
