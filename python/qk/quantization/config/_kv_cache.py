"""Rounding the keys and values that attention keeps."""

from __future__ import annotations

from pydantic import Field, field_validator

from qk.quantization._settings import Settings
from qk.quantization.config._keys import ALL
from qk.quantization.config._module_config import OpQuantizerConfig
from qk.quantization.config._schedule import QATSchedule


class KVCacheQuantConfig(Settings):
    """For the op that writes new keys or values to a cache, or the one that reads them.

    Args:
        op_quantizer_config: Its `op_input_spec` has their indices. Its other two fields must be None.
        qat_schedule: By default that of the op's module, or else the global one.
    """

    op_quantizer_config: OpQuantizerConfig
    qat_schedule: QATSchedule | None = Field(default=None, kw_only=True)

    @field_validator("op_quantizer_config")
    @classmethod
    def _check_specs(cls, config: OpQuantizerConfig) -> OpQuantizerConfig:
        inputs = config.op_input_spec
        if ALL in inputs or not inputs or not all(inputs.values()):
            raise ValueError(
                "op_input_spec must give a spec for the index of the keys or values, as in {1: spec}"
            )
        for field in ("op_output_spec", "op_state_spec"):
            if any(getattr(config, field).values()):
                raise ValueError(f"{field} must be None, since a cache only stores what it is given")
        return config

    def _to_dict(self) -> dict[str, object]:
        schedule = self.qat_schedule and {"qat_schedule": self.qat_schedule.model_dump(exclude_none=True)}
        return {"op_quantizer_config": self.op_quantizer_config._to_dict(), **(schedule or {})}
