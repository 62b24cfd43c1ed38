"""Quantization-aware training: the Quantizer, with its specs and configs."""

from qk.quantization._quantizer import Quantizer
from qk.quantization.config import ExecutionMode, ModuleQuantizerConfig, QuantizerConfig
from qk.quantization.spec import QuantizationSpec

__all__ = ["ExecutionMode", "ModuleQuantizerConfig", "QuantizationSpec", "Quantizer", "QuantizerConfig"]
