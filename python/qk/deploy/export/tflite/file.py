"""The tables of a .tflite file: its tensors, operators and buffers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import flatbuffers
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from qk._ops.plan import dtype_name
from qk._paths import Names
from qk._version import VERSION

# The options of an operator that are not named after it.
_OPTIONS = {
    "AVERAGE_POOL_2D": "Pool2D",
    "MAX_POOL_2D": "Pool2D",
    "MEAN": "Reducer",
    "REDUCE_MAX": "Reducer",
}
_LAST_BYTE_CODE = 127  # an older field holds an operator's code if it fits, and else this


class _AlignedBuffer(schema.BufferT):  # type: ignore[misc]
    """A microcontroller reads weights in place, and may trap if they are not aligned."""

    def Pack(self, builder: Any) -> Any:
        builder.Prep(16, len(self.data))
        return super().Pack(builder)


class File:
    """A tensor is known by its index."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self._buffers = [schema.BufferT()]  # the first is empty, and means "not a constant"
        self._operators: list[Any] = []
        self._codes: dict[int, int] = {}
        self._names = Names()

    def tensor(
        self,
        name: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        scale: Any = None,
        zero_point: int = 0,
        axis: int = 0,
    ) -> int:
        kind = getattr(schema.TensorType, dtype_name(dtype).upper())
        tensor = schema.TensorT(name=self._names.claim(name), shape=list(shape), type=kind, hasRank=True)
        if scale is not None:
            scales = scale.flatten().tolist()
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=[zero_point] * len(scales), quantizedDimension=axis
            )
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def constant(self, name: str, values: Tensor, *quantization: Any) -> int:
        index = self.tensor(name, values.shape, values.dtype, *quantization)
        self.tensors[index].buffer = len(self._buffers)
        self._buffers.append(
            _AlignedBuffer(data=values.cpu().contiguous().view(-1).view(torch.uint8).numpy())
        )
        return index

    def integers(self, name: str, values: Sequence[Any]) -> int:
        return self.constant(name, torch.tensor(values, dtype=torch.int32))

    def operator(self, op: str, inputs: Sequence[int], output: int, **options: Any) -> None:
        index = self._codes.setdefault(getattr(schema.BuiltinOperator, op), len(self._codes))
        operator = schema.OperatorT(opcodeIndex=index, inputs=list(inputs), outputs=[output])
        if options:
            table = _OPTIONS.get(op, op.title().replace("_", "")) + "Options"
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, table)
            operator.builtinOptions = getattr(schema, table + "T")(**options)
        self._operators.append(operator)

    def pack(self, inputs: list[int], outputs: list[int]) -> bytes:
        def signature(role: str, tensors: list[int]) -> list[Any]:
            names = [role] if len(tensors) == 1 else [f"{role}_{index}" for index in range(len(tensors))]
            return [schema.TensorMapT(name=n, tensorIndex=t) for n, t in zip(names, tensors, strict=True)]

        ends = {"inputs": signature("input", inputs), "outputs": signature("output", outputs)}
        model = schema.ModelT(
            version=3,
            description=f"qk {VERSION}",
            operatorCodes=[
                schema.OperatorCodeT(builtinCode=code, deprecatedBuiltinCode=min(code, _LAST_BYTE_CODE))
                for code in self._codes
            ],
            subgraphs=[schema.SubGraphT(self.tensors, inputs, outputs, self._operators, "main")],
            buffers=self._buffers,
            signatureDefs=[schema.SignatureDefT(**ends, signatureKey="serving_default")],
        )
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())
