"""Quantization-aware training: the Quantizer, with its specs and configs."""

import importlib
from typing import TYPE_CHECKING, Any

from qk.quantization._quantizer import Quantizer
from qk.quantization.config import ExecutionMode, ModuleQuantizerConfig, QuantizerConfig
from qk.quantization.spec import QuantizationSpec

if TYPE_CHECKING:
    from qk.deploy import Comparison, IntegerLayer

__all__ = [
    "Comparison",
    "ExecutionMode",
    "IntegerLayer",
    "ModuleQuantizerConfig",
    "QuantizationSpec",
    "Quantizer",
    "QuantizerConfig",
]


def __getattr__(name: str) -> Any:
    """Training loads nothing of `qk.deploy`."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("qk.deploy"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
