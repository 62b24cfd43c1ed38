"""Which specs apply to the tensors of one module."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from pydantic import Field, field_validator

from qk.quantization._settings import Settings
from qk.quantization.config import _keys
from qk.quantization.config._keys import ALL
from qk.quantization.config._schedule import QATSchedule
from qk.quantization.spec import (
    PerBlockGranularity,
    PerChannelGranularity,
    QuantizationGranularity,
    QuantizationSpec,
    default_activation_quantization_spec,
    default_weight_quantization_spec,
)

MODULE_SPECS = ("module_input_spec", "module_output_spec", "module_state_spec")

_Indexed = dict[int | str, QuantizationSpec | None]
_Named = dict[str, QuantizationSpec | None]


class _ModulePresets:
    """Symmetric weights, with activations left float. An omitted axis is each op's natural one."""

    def w8(self, *, axis: int | None = None) -> ModuleQuantizerConfig:
        """int8 weights, per channel."""
        return self._weights("int8", PerChannelGranularity(axis=axis))

    def w4(self, *, axis: int | None = None) -> ModuleQuantizerConfig:
        """int4 weights, per channel."""
        return self._weights("int4", PerChannelGranularity(axis=axis))

    def w4_per_block(self, *, block_size: int = 32, axis: int | None = None) -> ModuleQuantizerConfig:
        """int4 weights, in blocks along the input dimension."""
        return self._weights("int4", PerBlockGranularity(axis=axis, block_size=block_size))

    def _weights(self, dtype: Any, granularity: QuantizationGranularity) -> ModuleQuantizerConfig:
        weight = QuantizationSpec(dtype=dtype, granularity=granularity)
        return ModuleQuantizerConfig(
            op_input_spec={ALL: None}, op_output_spec={ALL: None}, op_state_spec={"weight": weight}
        )


class _OpSpecs(Settings):
    op_input_spec: _Indexed = Field(default={ALL: default_activation_quantization_spec()})
    op_output_spec: _Indexed = Field(default={ALL: default_activation_quantization_spec()})
    op_state_spec: _Named = Field(default={"weight": default_weight_quantization_spec()})

    @field_validator("op_input_spec", "op_output_spec", mode="before")
    @classmethod
    def _read_indexed(cls, specs: Any) -> Any:
        return {ALL: None} if specs is None else _read_specs(specs, _keys.index, example=ALL)

    @field_validator("op_state_spec", mode="before")
    @classmethod
    def _read_named(cls, specs: Any) -> Any:
        return {ALL: None} if specs is None else _read_specs(specs, str, example="weight")

    def _has_specs(self, weights: bool = True) -> bool:
        activations = [*self.op_input_spec.values(), *self.op_output_spec.values()]
        return any(activations) or (weights and any(self.op_state_spec.values()))

    def _to_dict(self) -> dict[str, Any]:
        return {name: each_to_dict(getattr(self, name)) for name in _OpSpecs.model_fields}


class OpQuantizerConfig(_OpSpecs):
    """The specs for one op, or one type of op. Its three fields are as in `ModuleQuantizerConfig`."""


class ModuleQuantizerConfig(_OpSpecs):
    """The specs for the ops in a module and its children.

    An omitted dict takes the default. Within a dict, `"*"` stands for every tensor not named; a tensor with
    no entry, or with None, stays float. So does every tensor if one of the first three is itself None.

    Args:
        op_input_spec: By an input's index. The default is int8, symmetric, per tensor.
        op_output_spec: By an output's index, with the same default.
        op_state_spec: By a parameter's name. The default is int8, symmetric, per channel, for "weight".
        op_type_config: In place of those three, by an op's type, such as "linear". None means float.
        op_name_config: The same, by a regular expression for an op's name. It beats a type.
        module_input_spec: For the selected module's own inputs, whatever reads them. It beats any op's spec.
        module_output_spec: The same, for its outputs.
        module_state_spec: The same, for its own parameters and buffers.
    """

    presets: ClassVar[_ModulePresets] = _ModulePresets()

    qat_schedule: QATSchedule | None = None
    op_type_config: dict[str, OpQuantizerConfig | None] = Field(default={}, kw_only=True)
    op_name_config: dict[str, OpQuantizerConfig | None] = Field(default={}, kw_only=True)
    module_input_spec: _Indexed = Field(default={}, kw_only=True)
    module_output_spec: _Indexed = Field(default={}, kw_only=True)
    module_state_spec: _Named = Field(default={}, kw_only=True)

    @field_validator("op_type_config", "op_name_config", mode="before")
    @classmethod
    def _read_ops(cls, configs: Any, info: Any) -> Any:
        read_key = _keys.op_type if info.field_name == "op_type_config" else _keys.pattern
        return _keys.read_keys(configs, read_key)

    @field_validator("module_input_spec", "module_output_spec", mode="before")
    @classmethod
    def _read_edges(cls, specs: Any) -> Any:
        return _read_specs(specs, _keys.index, example=ALL)

    @field_validator("module_state_spec", mode="before")
    @classmethod
    def _read_state(cls, specs: Any) -> Any:
        return _read_specs(specs, str, example="weight")

    def _op_configs(self) -> list[OpQuantizerConfig]:
        return list(filter(None, [*self.op_type_config.values(), *self.op_name_config.values()]))

    def _has_specs(self, weights: bool = True) -> bool:
        """Without `weights`, whether an op's activations may have one."""
        own = weights and any(any(getattr(self, field).values()) for field in MODULE_SPECS)
        return own or super()._has_specs(weights) or any(op._has_specs(weights) for op in self._op_configs())

    def _to_dict(self) -> dict[str, Any]:
        fields = super()._to_dict()
        if self.qat_schedule is not None:
            fields["qat_schedule"] = self.qat_schedule.model_dump(exclude_none=True)
        return fields | {name: each_to_dict(value) for name, value in self if value and name not in fields}


def _read_specs(specs: Any, read_key: Callable[[Any], Any], example: str) -> Any:
    fields = QuantizationSpec.model_fields
    if isinstance(specs, QuantizationSpec) or (isinstance(specs, Mapping) and fields.keys() & specs):
        raise ValueError(f"a spec needs a key that says which tensor it is for, as in {{{example!r}: spec}}")
    return _keys.read_keys(specs, read_key)


def each_to_dict(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: None if value is None else value._to_dict() for key, value in mapping.items()}
