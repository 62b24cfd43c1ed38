"""Modules that stand in for torch.ao.quantization's. docs/reference/modules.md is their reference."""

from qk._dropin.accelerate import accelerate
from qk._dropin.fake_quantize import FakeQuantize, FusedMovingAvgObsFakeQuantize
from qk._dropin.learnable import LearnableFakeQuantize
from qk._dropin.observers import (
    MinMaxObserver,
    MovingAverageMinMaxObserver,
    MovingAveragePerChannelMinMaxObserver,
    Observer,
    PerChannelMinMaxObserver,
)
from qk._training import hosts

__all__ = [
    "FakeQuantize",
    "FusedMovingAvgObsFakeQuantize",
    "LearnableFakeQuantize",
    "MinMaxObserver",
    "MovingAverageMinMaxObserver",
    "MovingAveragePerChannelMinMaxObserver",
    "PerChannelMinMaxObserver",
    "accelerate",
]

hosts.register("fake_quantize", "FakeQuantizeBase", FakeQuantize)
hosts.register("observer", "ObserverBase", Observer)
