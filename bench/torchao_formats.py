"""torchao's fake quantizers, by the name of the format that has their bits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization.qat import FakeQuantizerBase
from torchao.quantization.qat import fake_quantize_config as configs

EAGER, COMPILED = "torchao", "torchao compiled"

Rounding = Callable[[Tensor], Tensor]


class StraightThrough(torch.autograd.Function):
    """torchao's MX and NVFP4 layers quantize and dequantize inside such a function."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, round_trip: Rounding) -> Tensor:
        return round_trip(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


def mx(dtype: torch.dtype | str) -> Rounding:
    def round_trip(x: Tensor) -> Any:
        return MXTensor.to_mx(x, dtype, 32, ScaleCalculationMode.RCEIL).dequantize(x.dtype)

    return lambda x: StraightThrough.apply(x, round_trip)


def nvfp4(x: Tensor) -> Any:
    return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max())).dequantize()


TORCHAO: dict[str, Rounding] = {
    **{
        name: FakeQuantizerBase.from_config(config)
        for name, config in {
            "int4_group": configs.IntxFakeQuantizeConfig(
                torch.int4,  # type: ignore[attr-defined]
                group_size=32,
                scale_precision=None,
            ),
            "int8_token": configs.IntxFakeQuantizeConfig(
                torch.int8, "per_token", is_symmetric=False, scale_precision=None
            ),
            "int4_weight_only": configs.Int4WeightFakeQuantizeConfig(128, torch.bfloat16),
            "float8_row": configs.Float8FakeQuantizeConfig(),
        }.items()
    },
    "mxfp8": mx(torch.float8_e4m3fn),
    "mxfp6": mx("fp6_e2m3"),
    "mxfp4": mx(torch.float4_e2m1fn_x2),
    "nvfp4": lambda x: StraightThrough.apply(x, nvfp4),
}
