"""Which specs apply to which modules."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any, ClassVar

from pydantic import Field, field_validator, model_validator
from torch import nn

from qk.quantization._settings import Choice, Settings, key_error
from qk.quantization.config import _yaml
from qk.quantization.config._schedule import QATSchedule
from qk.quantization.spec import (
    PerBlockGranularity,
    PerChannelGranularity,
    QuantizationGranularity,
    QuantizationSpec,
    default_activation_quantization_spec,
    default_weight_quantization_spec,
)

_ALL = "*"

_Indexed = dict[int | str, QuantizationSpec | None]
_Selector = str | type[nn.Module]


class ExecutionMode(Choice):
    """Whether quantizers are placed in an exported graph, or around ops as they run."""

    GRAPH = "graph"
    EAGER = "eager"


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
            op_input_spec={_ALL: None}, op_output_spec={_ALL: None}, op_state_spec={"weight": weight}
        )


class ModuleQuantizerConfig(Settings):
    """The specs for the ops in a module and its children.

    An omitted dict takes the default. Within a dict, `"*"` stands for every tensor not named; a tensor with
    no entry, or with None, stays float. So does every tensor if the dict itself is None.

    Args:
        op_input_spec: By an input's index. The default is int8, symmetric, per tensor.
        op_output_spec: By an output's index, with the same default.
        op_state_spec: By a parameter's name. The default is int8, symmetric, per channel, for "weight".
    """

    _UNSUPPORTED = dict.fromkeys(
        ["op_type_config", "op_name_config", "module_input_spec", "module_output_spec", "module_state_spec"]
    )
    presets: ClassVar[_ModulePresets] = _ModulePresets()

    op_input_spec: _Indexed = Field(default={_ALL: default_activation_quantization_spec()})
    op_output_spec: _Indexed = Field(default={_ALL: default_activation_quantization_spec()})
    op_state_spec: dict[str, QuantizationSpec | None] = Field(
        default={"weight": default_weight_quantization_spec()}
    )
    qat_schedule: QATSchedule | None = None

    @field_validator("op_input_spec", "op_output_spec", mode="before")
    @classmethod
    def _read_indexed(cls, specs: Any) -> Any:
        return _read_specs(specs, _index, example=_ALL)

    @field_validator("op_state_spec", mode="before")
    @classmethod
    def _read_named(cls, specs: Any) -> Any:
        return _read_specs(specs, str, example="weight")

    def _has_specs(self, weights: bool = True) -> bool:
        activations = [*self.op_input_spec.values(), *self.op_output_spec.values()]
        return any(activations) or (weights and any(self.op_state_spec.values()))

    def _to_dict(self) -> dict[str, Any]:
        fields = {name: _each_to_dict(value) for name, value in self if name != "qat_schedule"}
        if self.qat_schedule is not None:
            fields["qat_schedule"] = self.qat_schedule.model_dump(exclude_none=True)
        return fields


class _Presets:
    """`ModuleQuantizerConfig.presets`, for the whole model."""

    def w8(self, *, axis: int | None = None, execution_mode: str = "graph") -> QuantizerConfig:
        """int8 weights, per channel; float activations."""
        return self._everywhere(ModuleQuantizerConfig.presets.w8(axis=axis), execution_mode)

    def w4(self, *, axis: int | None = None, execution_mode: str = "graph") -> QuantizerConfig:
        """int4 weights, per channel; float activations."""
        return self._everywhere(ModuleQuantizerConfig.presets.w4(axis=axis), execution_mode)

    def w4_per_block(
        self, *, block_size: int = 32, axis: int | None = None, execution_mode: str = "graph"
    ) -> QuantizerConfig:
        """int4 weights, in blocks along the input dimension; float activations."""
        config = ModuleQuantizerConfig.presets.w4_per_block(block_size=block_size, axis=axis)
        return self._everywhere(config, execution_mode)

    def _everywhere(self, config: ModuleQuantizerConfig, execution_mode: Any) -> QuantizerConfig:
        return QuantizerConfig(global_config=config, execution_mode=execution_mode)


class QuantizerConfig(Settings):
    """A config for each module. A name beats a type, which beats the global config; None means float.

    An override replaces the config that it beats, and takes nothing from it.

    Args:
        module_type_configs: By a class, or by its name, such as "torch.nn.Linear".
        module_name_configs: By a regular expression for the whole of a module's name. The last match wins.
        execution_mode: "graph" or "eager".
        quantize_bias: Round biases in training as the integer model will.
        save_codes: Hold codes in place of floats for the backward pass, as `qk.save_codes()` does.
    """

    _UNSUPPORTED = dict.fromkeys(["preserved_attributes", "kv_cache_quant_configs"])
    presets: ClassVar[_Presets] = _Presets()

    global_config: ModuleQuantizerConfig | None = Field(default_factory=lambda: ModuleQuantizerConfig())
    module_type_configs: dict[str, ModuleQuantizerConfig | None] = Field(default={})
    module_name_configs: dict[str, ModuleQuantizerConfig | None] = Field(default={})
    execution_mode: ExecutionMode = ExecutionMode.GRAPH
    quantize_bias: bool = False
    save_codes: bool = True

    _read_mode = field_validator("execution_mode", mode="before")(lambda mode: ExecutionMode(mode))

    @field_validator("module_type_configs", mode="before")
    @classmethod
    def _read_types(cls, configs: Any) -> Any:
        return {} if configs is None else _read_keys(configs, type_name)

    @field_validator("module_name_configs", mode="before")
    @classmethod
    def _read_names(cls, configs: Any) -> Any:
        return {} if configs is None else _read_keys(configs, _pattern)

    def set_execution_mode(self, mode: str) -> QuantizerConfig:
        """Like the other setters, it changes this config and returns it."""
        self.execution_mode = ExecutionMode(mode)
        return self

    def set_global(self, config: ModuleQuantizerConfig | None) -> QuantizerConfig:
        self.global_config = config
        return self

    def set_module_type(
        self, module_type: _Selector, config: ModuleQuantizerConfig | None
    ) -> QuantizerConfig:
        self.module_type_configs = _with_last(self.module_type_configs, type_name(module_type), config)
        return self

    def set_module_name(self, module_name: str, config: ModuleQuantizerConfig | None) -> QuantizerConfig:
        self.module_name_configs = _with_last(self.module_name_configs, _pattern(module_name), config)
        return self

    def without(self, *targets: _Selector | Iterable[_Selector]) -> QuantizerConfig:
        """Leaves these classes and module names float."""
        return self._override(_flatten(targets), None)

    def only_for(self, *targets: _Selector | Iterable[_Selector]) -> QuantizerConfig:
        """Moves the global config to these classes and module names."""
        selectors = _flatten(targets)
        if not selectors or self.global_config is None:
            raise ValueError("only_for needs a global config, and at least one class or name to move it to")
        return self._override(selectors, self.global_config).set_global(None)

    def _override(self, selectors: list[_Selector], config: ModuleQuantizerConfig | None) -> QuantizerConfig:
        changed = self.model_copy()  # a bad selector must leave this one as it was
        for selector in selectors:
            own = config and config.model_copy()
            if isinstance(selector, str):
                changed.set_module_name(selector, own)
            else:
                changed.set_module_type(selector, own)
        self.module_type_configs = changed.module_type_configs
        self.module_name_configs = changed.module_name_configs
        return self

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any]) -> QuantizerConfig:
        """From the data of a YAML file: `{"quantization_config": {...}}`."""
        return _Document.model_validate(config_dict).quantization_config

    @classmethod
    def from_yaml(cls, yml: str | os.PathLike[str] | IO[str] | IO[bytes]) -> QuantizerConfig:
        """From a path or an open file. A mistake in it is a ValueError that gives the line."""
        return _yaml.read(yml, cls.from_dict)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for `from_dict`."""
        config = self._checked()
        fields = {
            "execution_mode": config.execution_mode.value,
            **config.model_dump(include={"quantize_bias", "save_codes"}, exclude_defaults=True),
            "global_config": config.global_config and config.global_config._to_dict(),
            "module_type_configs": _each_to_dict(config.module_type_configs),
            "module_name_configs": _each_to_dict(config.module_name_configs),
        }
        return {"quantization_config": {name: value for name, value in fields.items() if value != {}}}

    def to_yaml(self, yml: str | os.PathLike[str] | IO[str] | None = None) -> str:
        """Returns the text for `from_yaml`, and writes it to the path or open file, if one is given."""
        return _yaml.write(self.to_dict(), yml)

    def _checked(self) -> QuantizerConfig:
        """A copy that is validated afresh, since the dicts in a config can be edited in place."""

        def unpacked(value: Any) -> Any:
            if isinstance(value, dict | QuantizerConfig | ModuleQuantizerConfig):
                return {key: unpacked(item) for key, item in dict(value).items()}
            return value

        return self.model_validate(unpacked(self))


class _Document(Settings):
    quantization_config: QuantizerConfig
    quantization_spec: Any = None  # only a place to define anchors

    @model_validator(mode="before")
    @classmethod
    def _check_nesting(cls, data: Any) -> Any:
        for key in data if isinstance(data, Mapping) else ():
            if key in QuantizerConfig.model_fields:
                raise key_error(key, f"{key!r} belongs under quantization_config")
        return data


def type_name(selector: object) -> str:
    """A class's full name. A name stays a name: looking it up could import something."""
    if isinstance(selector, type) and issubclass(selector, nn.Module):
        return f"{selector.__module__}.{selector.__qualname__}"
    if isinstance(selector, str) and selector:
        return selector
    raise ValueError(f"expected a subclass of torch.nn.Module or its name, not {selector!r}")


def _pattern(selector: object) -> str:
    # The children of a Sequential have numbers for names.
    if isinstance(selector, bool) or not isinstance(selector, str | int):
        raise ValueError(f"expected a regular expression for a module's name, not {selector!r}")
    try:
        return re.compile(str(selector)).pattern
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(
            f"{selector!r} is not a regular expression ({error}); '.*' matches any text"
        ) from None


def _index(key: object) -> int | str:
    if key == _ALL:
        return _ALL
    if not str(key).isdecimal():
        raise ValueError(f"expected an index such as 0, or '*' for all, not {key!r}")
    return int(str(key))


def _read_specs(specs: Any, read_key: Callable[[Any], Any], example: str) -> Any:
    if specs is None:
        return {_ALL: None}
    fields = QuantizationSpec.model_fields
    if isinstance(specs, QuantizationSpec) or (isinstance(specs, Mapping) and fields.keys() & specs):
        raise ValueError(f"a spec needs a key that says which tensor it is for, as in {{{example!r}: spec}}")
    return _read_keys(specs, read_key)


def _read_keys(mapping: Any, read_key: Callable[[Any], Any]) -> Any:
    if not isinstance(mapping, Mapping):
        return mapping
    result = {}
    for key, value in mapping.items():
        try:
            name = read_key(key)
        except ValueError as error:
            raise key_error(key, str(error)) from None
        if name in result:
            raise key_error(key, f"{name!r} is given twice")
        result[name] = value
    return result


def _with_last(configs: dict[str, Any], key: str, config: ModuleQuantizerConfig | None) -> dict[str, Any]:
    return {name: old for name, old in configs.items() if name != key} | {key: config}


def _flatten(targets: Iterable[Any]) -> list[_Selector]:
    return [
        one for target in targets for one in (target if isinstance(target, list | tuple | set) else [target])
    ]


def _each_to_dict(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: None if value is None else value._to_dict() for key, value in mapping.items()}
