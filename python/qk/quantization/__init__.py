"""Quantization-aware training: the Quantizer, with its specs and configs."""

from qk.quantization._integer import Comparison, IntegerLayer
from qk.quantization._quantizer import Quantizer
from qk.quantization.config import ExecutionMode, ModuleQuantizerConfig, QuantizerConfig
from qk.quantization.spec import QuantizationSpec

__all__ = [
    "Comparison",
    "ExecutionMode",
    "IntegerLayer",
    "ModuleQuantizerConfig",
    "QuantizationSpec",
    "Quantizer",
    "QuantizerConfig",
]
