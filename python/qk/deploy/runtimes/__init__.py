"""How each runtime computes the integer ops."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType

from qk._targets import TARGETS, resolve
from qk.deploy.runtimes.ascend import Ascend
from qk.deploy.runtimes.base import Runtime
from qk.deploy.runtimes.litert import LiteRT
from qk.deploy.runtimes.onnxruntime import OnnxRuntime
from qk.deploy.runtimes.tflite_micro import TFLiteMicro
from qk.deploy.runtimes.xnnpack import Xnnpack

__all__ = ["RUNTIMES", "Runtime", "runtime_for"]

_SPECIAL: dict[str, type[Runtime]] = {
    "xnnpack": Xnnpack,
    "litert_reference": LiteRT,
    "tflite_micro": TFLiteMicro,
    "cmsis_nn": TFLiteMicro,
    "onnxruntime": OnnxRuntime,
    "ascend": Ascend,
}

RUNTIMES: Mapping[str, Runtime] = MappingProxyType(
    {name: _SPECIAL.get(name, Runtime)(name, *target) for name, target in TARGETS.items()}
)


def runtime_for(target: str | Runtime) -> Runtime:
    if isinstance(target, Runtime):
        return target
    try:
        resolve(str(target), None, None)
    except RuntimeError as error:
        raise ValueError(str(error).removeprefix("qk.requant: ")) from None
    return RUNTIMES[target.lower()]
