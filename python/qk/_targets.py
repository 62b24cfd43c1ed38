"""How each deployment runtime requantizes. docs/reference/targets.md has the evidence."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple


class Target(NamedTuple):
    arithmetic: str
    rounding: str


_TARGETS = {
    "xnnpack": Target("float32", "half_even"),
    "onnxruntime": Target("float32", "half_even"),
    "fbgemm": Target("float32", "half_even"),
    "gemmlowp": Target("fixed_double", "half_away"),
    "cmsis_nn": Target("fixed_double", "half_away"),
    "litert_reference": Target("fixed_double", "half_away"),
    "tflite_micro": Target("fixed_double", "half_away"),
    "tosa_double": Target("fixed_double", "half_away"),
    "ruy_x86": Target("fixed_double", "half_up"),
    "tosa_single": Target("fixed", "half_up"),
    "cmsis_nn_single": Target("fixed", "half_up"),
    "ruy_arm64": Target("fixed", "half_up"),
    "tvm_upward": Target("fixed", "half_up"),
    "tvm_tonearest": Target("fixed", "half_away"),
    "litert_reference_fc": Target("float64", "half_away"),
    "mlir": Target("mlir", "toward_zero"),
    "ascend": Target("ascend", "half_even"),
}

TARGETS: Mapping[str, Target] = MappingProxyType(_TARGETS)

_LITERT = (
    "LiteRT uses four arithmetics, so name the kernel: 'xnnpack' (its default), 'ruy_x86' (optimized kernels "
    "on x86; 'ruy_arm64' on Arm), 'litert_reference' (reference convolution and QUANTIZE) or "
    "'litert_reference_fc' (reference fully-connected)"
)


def resolve(target: str | None, arithmetic: str | None, rounding: str | None) -> tuple[str, str]:
    """The arithmetic and rounding that these options ask for."""
    if target is None:
        return "float32" if arithmetic is None else arithmetic, "half_even" if rounding is None else rounding
    if arithmetic is not None or rounding is not None:
        raise RuntimeError(
            f"qk.requant: target {target!r} sets both arithmetic and rounding, so neither may be given"
        )
    name = str(target).lower()
    if name in ("tflite", "litert"):
        raise RuntimeError(f"qk.requant: target is {target!r}, but {_LITERT}")
    if name not in _TARGETS:
        raise RuntimeError(f"qk.requant: target is {target!r}, but must be one of {', '.join(_TARGETS)}")
    return _TARGETS[name]
