"""Which specs apply to which modules."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import IO, Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator
from torch import nn

from qk._block_formats import Format
from qk._text import look_up
from qk.quantization._settings import Choice, Settings, key_error
from qk.quantization.config import _keys, _yaml
from qk.quantization.config._kv_cache import KVCacheQuantConfig
from qk.quantization.config._module_config import (
    MODULE_SPECS,
    ModuleQuantizerConfig,
    OpQuantizerConfig,
    each_to_dict,
)
from qk.quantization.config._roles import Role
from qk.quantization.config._schedule import QATSchedule
from qk.quantization.spec import PerChannelGranularity, QuantizationScheme, QuantizationSpec

_Selector = str | type[nn.Module]
_SELECTORS = ("module_type_configs", "module_name_configs")


class ExecutionMode(Choice):
    """Whether quantizers are placed in an exported graph, or around ops as they run."""

    GRAPH = "graph"
    EAGER = "eager"


class _Presets:
    """`ModuleQuantizerConfig.presets` for the whole model, and what two runtimes require."""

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

    def litert(
        self, *, activations: str = "int8", qat_schedule: QATSchedule | None = None
    ) -> QuantizerConfig:
        """LiteRT's 8-bit specification, which is also TFLite Micro's, or with "int16" its 16x8."""
        schemes = {"int8": "asymmetric", "int16": "symmetric"}
        return self._for("litert", activations, look_up("activations", activations, schemes), qat_schedule)

    def onnxruntime(self, *, qat_schedule: QATSchedule | None = None) -> QuantizerConfig:
        """The same 8 bits, in the ops that onnxruntime has integer kernels for."""
        return self._for("onnxruntime", "int8", "asymmetric", qat_schedule)

    def llm(
        self,
        weights: str | Format,
        activations: str | Format | None = None,
        embeddings: str | Format | None = None,
        *,
        qat_schedule: QATSchedule | None = None,
        kv_cache: str | Format | None = None,
    ) -> QuantizerConfig:
        """A language model's layers in a format, in eager mode. Norms, routers and adapters stay float.

        Args:
            activations: A format for the layers' inputs.
            embeddings: One for the token table and the head.
            kv_cache: One for the keys and values, as `scaled_dot_product_attention` reads them.
        """

        def of(weight: str | Format) -> ModuleQuantizerConfig:
            inputs: Any = {"*": None if activations is None else QuantizationSpec(format=activations)}  # type: ignore[arg-type]
            states: Any = {"weight": QuantizationSpec(format=weight)}  # type: ignore[arg-type]
            return ModuleQuantizerConfig(
                op_input_spec=inputs,
                op_output_spec={"*": None},
                op_state_spec=states,
                qat_schedule=qat_schedule,
            )

        roles: Any = {"layers": of(weights)} | ({} if embeddings is None else {"embeddings": of(embeddings)})
        config = QuantizerConfig(
            global_config=None, execution_mode=ExecutionMode.EAGER, module_role_configs=roles
        )
        if kv_cache is not None:
            specs: Any = dict.fromkeys((1, 2), QuantizationSpec(format=kv_cache))  # type: ignore[arg-type]
            op = OpQuantizerConfig(op_input_spec=specs, op_output_spec={}, op_state_spec={})
            cache = KVCacheQuantConfig(op_quantizer_config=op, qat_schedule=qat_schedule)
            config.kv_cache_quant_configs = {"scaled_dot_product_attention": cache}
        return config

    def _for(self, runtime: Any, dtype: Any, scheme: Any, schedule: QATSchedule | None) -> QuantizerConfig:
        specs: Any = {"*": QuantizationSpec(dtype=dtype, qscheme=scheme)}
        weight = QuantizationSpec(
            qscheme=QuantizationScheme.SYMMETRIC_WITH_CLIPPING, granularity=PerChannelGranularity()
        )
        config = ModuleQuantizerConfig(
            op_input_spec=specs, op_output_spec=specs, op_state_spec={"weight": weight}, qat_schedule=schedule
        )
        return QuantizerConfig(global_config=config, quantize_bias=True, runtime=runtime)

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
        extra_ops: Types of op to quantize besides the mode's own, such as "embedding", "matmul" or "sub".
        preserved_attributes: The model's attributes that graph mode is to give the models that it builds.
        runtime: "litert" or "onnxruntime", to have a quantizer wherever that runtime holds a tensor.
        module_role_configs: For a language model's "layers" or "embeddings". A type or a name beats it.
        kv_cache_quant_configs: By the type of an op that handles a KV cache. It beats all else for that op.
    """

    presets: ClassVar[_Presets] = _Presets()

    global_config: ModuleQuantizerConfig | None = Field(default_factory=lambda: ModuleQuantizerConfig())
    module_type_configs: dict[str, ModuleQuantizerConfig | None] = Field(default={})
    module_name_configs: dict[str, ModuleQuantizerConfig | None] = Field(default={})
    execution_mode: ExecutionMode = ExecutionMode.GRAPH
    quantize_bias: bool = False
    save_codes: bool = True
    extra_ops: tuple[str, ...] = Field(default=(), kw_only=True)
    preserved_attributes: tuple[str, ...] = Field(default=(), kw_only=True)
    runtime: Literal["litert", "onnxruntime"] | None = Field(default=None, kw_only=True)
    module_role_configs: dict[Role, ModuleQuantizerConfig | None] = Field(default={}, kw_only=True)
    kv_cache_quant_configs: dict[str, KVCacheQuantConfig] = Field(default={}, kw_only=True)

    _read_caches = field_validator("kv_cache_quant_configs", mode="before")(
        lambda configs: _keys.read_keys(configs or None, _keys.op_type)
    )
    _read_mode = field_validator("execution_mode", mode="before")(lambda mode: ExecutionMode(mode))

    @field_validator(*_SELECTORS, mode="before")
    @classmethod
    def _read_selectors(cls, configs: Any, info: Any) -> Any:
        return _keys.read_keys(
            configs, _keys.type_name if info.field_name == _SELECTORS[0] else _keys.pattern
        )

    @field_validator("extra_ops", "preserved_attributes", mode="before")
    @classmethod
    def _read_list(cls, names: Any) -> Any:
        if isinstance(names, str):
            raise ValueError(f"expected a list of names, as in [{names!r}]")
        return () if names is None else names

    _read_ops = field_validator("extra_ops")(lambda ops: tuple(map(_keys.op_type, ops)))

    @field_validator("global_config")
    @classmethod
    def _check_global(cls, config: ModuleQuantizerConfig | None) -> ModuleQuantizerConfig | None:
        for field in MODULE_SPECS:
            if config is not None and getattr(config, field):
                message = f'{field} is for a selected module. Select one by type or name; "" names the model'
                raise key_error(field, message)
        return config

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
        return self._select(module_type_configs={_keys.type_name(module_type): config})

    def set_module_name(self, module_name: str, config: ModuleQuantizerConfig | None) -> QuantizerConfig:
        return self._select(module_name_configs={_keys.pattern(module_name): config})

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
        new = QuantizerConfig()  # a bad selector must leave this one as it was
        for selector in selectors:
            own = config and config.model_copy()
            if isinstance(selector, str):
                new.set_module_name(selector, own)
            else:
                new.set_module_type(selector, own)
        return self._select(**{field: getattr(new, field) for field in _SELECTORS})

    def _select(self, **selectors: Any) -> QuantizerConfig:
        """Puts these last. Only they are validated, so that a call costs the same however many there are."""
        new = QuantizerConfig(global_config=None, **selectors)
        for field in selectors:
            for key, config in getattr(new, field).items():
                getattr(self, field).pop(key, None)
                getattr(self, field)[key] = config
        return self

    def __copy__(self) -> QuantizerConfig:
        copied = super().__copy__()
        vars(copied).update({field: dict(getattr(self, field)) for field in _SELECTORS})
        return copied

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
            **config.model_dump(include={"quantize_bias", "save_codes", "runtime"}, exclude_defaults=True),
            **{name: list(value) for name, value in config if value and isinstance(value, tuple)},
            "global_config": config.global_config and config.global_config._to_dict(),
            **{field: each_to_dict(getattr(config, field)) for field in ("module_role_configs", *_SELECTORS)},
            "kv_cache_quant_configs": each_to_dict(config.kv_cache_quant_configs),
        }
        return {"quantization_config": {name: value for name, value in fields.items() if value != {}}}

    def to_yaml(self, yml: str | os.PathLike[str] | IO[str] | None = None) -> str:
        """Returns the text for `from_yaml`, and writes it to the path or open file, if one is given."""
        return _yaml.write(self.to_dict(), yml)

    def _checked(self) -> QuantizerConfig:
        """A copy that is validated afresh, since the dicts in a config can be edited in place."""

        def unpacked(value: Any) -> Any:
            if isinstance(
                value, dict | QuantizerConfig | KVCacheQuantConfig | ModuleQuantizerConfig | OpQuantizerConfig
            ):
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


def _flatten(targets: Iterable[Any]) -> list[_Selector]:
    return [
        one for target in targets for one in (target if isinstance(target, list | tuple | set) else [target])
    ]
