"""FBGEMM's AVX2 kernels, which libtorch_cpu exports, through ctypes."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Callable
from ctypes import c_float, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import qk


class _Quantization(ctypes.Structure):
    _fields_ = (("scale", c_float), ("zero_point", c_int), ("precision", c_int))


class _Requantization(ctypes.Structure):
    _fields_ = (("ratio", c_float), ("multiplier", c_int), ("shift", c_int), ("target", _Quantization))


AVAILABLE = platform.machine() == "x86_64"


def _bind(
    symbol: str, x: Tensor, dtype: torch.dtype, reuse: bool, parameters: ctypes.Structure, *rest: Any
) -> Callable[[], Tensor]:
    """Like the op beside it, this allocates its result unless told to reuse one."""
    kernel = getattr(ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so")), symbol)
    source, arguments = c_void_p(x.data_ptr()), (c_int64(x.numel()), ctypes.byref(parameters), 0, 1, *rest)
    kept = torch.empty_like(x, dtype=dtype) if reuse else None

    def run() -> Tensor:
        out = torch.empty_like(x, dtype=dtype) if kept is None else kept
        kernel(source, c_void_p(out.data_ptr()), *arguments)
        return out

    return run


def requantize(
    x: Tensor, ratio: float, zero_point: int, *, fixed: bool = False, reuse: bool = False
) -> Callable[[], Tensor]:
    """Its vector kernels write only uint8, so the int8 zero point, and the result, are 128 higher."""
    name = "20RequantizeFixedPoint" if fixed else "10Requantize"
    parameters = _Requantization(
        ratio, *qk.quantize_multiplier(ratio), _Quantization(1.0, zero_point + 128, 8)
    )
    return _bind(
        f"_ZN6fbgemm{name}IhEEvPKiPT_lRKNS_20RequantizationParamsEii", x, torch.uint8, reuse, parameters
    )


def fake_quantize(x: Tensor, scale: float, zero_point: int) -> Callable[[], Tensor]:
    symbol = "_ZN6fbgemm23FusedQuantizeDequantizeIaEEvPKfPflRKNS_24TensorQuantizationParamsEiif"
    return _bind(symbol, x, torch.float32, False, _Quantization(scale, zero_point, 8), c_float(0))
