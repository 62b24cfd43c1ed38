"""The module that the Quantizer puts on a tensor."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import nn

from qk.quantization.spec._registry import Registry


class FakeQuantizeImplBase(Registry, nn.Module):
    REGISTRY: ClassVar[dict[str, Any]] = {}
