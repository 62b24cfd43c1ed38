"""Which specs apply to which modules, and when. docs/reference/configs.md is the reference."""

from qk.quantization.config._schedule import QATSchedule
from qk.quantization.config.quantization_config import ExecutionMode, ModuleQuantizerConfig, QuantizerConfig

__all__ = ["ExecutionMode", "ModuleQuantizerConfig", "QATSchedule", "QuantizerConfig"]
