"""Fused, bit-exact quantization kernels for PyTorch. Importing qk registers `torch.ops.qk.*`."""

from qk import _autograd, _fake, _native, ascend  # noqa: F401  (the first three register the ops)
from qk._backends import use_backend
from qk._dropin import (
    FakeQuantize,
    FusedMovingAvgObsFakeQuantize,
    LearnableFakeQuantize,
    MinMaxObserver,
    MovingAverageMinMaxObserver,
    MovingAveragePerChannelMinMaxObserver,
    PerChannelMinMaxObserver,
    accelerate,
)
from qk._functional import dequant, fake_quant, quant, quantize_multiplier, requant, requant_fixed
from qk._match import match_targets
from qk._modules import Dequantize, Requantize
from qk._targets import TARGETS
from qk._training import sync_ranges
from qk._version import VERSION

__version__ = VERSION

__all__ = [
    "TARGETS",
    "Dequantize",
    "FakeQuantize",
    "FusedMovingAvgObsFakeQuantize",
    "LearnableFakeQuantize",
    "MinMaxObserver",
    "MovingAverageMinMaxObserver",
    "MovingAveragePerChannelMinMaxObserver",
    "PerChannelMinMaxObserver",
    "Requantize",
    "accelerate",
    "ascend",
    "dequant",
    "fake_quant",
    "match_targets",
    "quant",
    "quantize_multiplier",
    "requant",
    "requant_fixed",
    "sync_ranges",
    "use_backend",
]
