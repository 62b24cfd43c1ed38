"""Which specs apply to which modules, and when. docs/reference/configs.md is the reference."""

from qk.quantization.config._kv_cache import KVCacheQuantConfig
from qk.quantization.config._module_config import ModuleQuantizerConfig, OpQuantizerConfig
from qk.quantization.config._schedule import QATSchedule
from qk.quantization.config.quantization_config import ExecutionMode, QuantizerConfig

__all__ = [
    "ExecutionMode",
    "KVCacheQuantConfig",
    "ModuleQuantizerConfig",
    "OpQuantizerConfig",
    "QATSchedule",
    "QuantizerConfig",
]
