"""Fused, bit-exact quantization kernels for PyTorch. Importing qk registers `torch.ops.qk.*`."""

import importlib
from typing import TYPE_CHECKING, Any

from qk import ascend
from qk._block_formats import FORMATS, Format
from qk._modules import Dequantize, Requantize
from qk._ops.backends import use_backend
from qk._ops.block_functions import block_dequant, block_fake_quant, block_quant, pack, tensor_scale, unpack
from qk._ops.functions import dequant, fake_quant, quant, quantize_multiplier, requant, requant_fixed
from qk._ops.match import match_targets
from qk._targets import TARGETS
from qk._training import save_codes, sync_ranges
from qk._version import VERSION

if TYPE_CHECKING:
    from qk._dropin import (
        FakeQuantize,
        FusedMovingAvgObsFakeQuantize,
        LearnableFakeQuantize,
        MinMaxObserver,
        MovingAverageMinMaxObserver,
        MovingAveragePerChannelMinMaxObserver,
        PerChannelMinMaxObserver,
    )
    from qk._dropin.accelerate import accelerate

__version__ = VERSION

__all__ = [
    "FORMATS",
    "TARGETS",
    "Dequantize",
    "FakeQuantize",
    "Format",
    "FusedMovingAvgObsFakeQuantize",
    "LearnableFakeQuantize",
    "MinMaxObserver",
    "MovingAverageMinMaxObserver",
    "MovingAveragePerChannelMinMaxObserver",
    "PerChannelMinMaxObserver",
    "Requantize",
    "accelerate",
    "ascend",
    "block_dequant",
    "block_fake_quant",
    "block_quant",
    "dequant",
    "fake_quant",
    "match_targets",
    "pack",
    "quant",
    "quantize_multiplier",
    "requant",
    "requant_fixed",
    "save_codes",
    "sync_ranges",
    "tensor_scale",
    "unpack",
    "use_backend",
]


def __getattr__(name: str) -> Any:
    """The drop-in modules load on first use, since they watch for torchao's import."""
    if name not in __all__:
        raise AttributeError(f"module 'qk' has no attribute {name!r}")
    return globals().setdefault(name, getattr(importlib.import_module("qk._dropin"), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
