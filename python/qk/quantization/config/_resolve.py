"""Applying a config's selectors to a model."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from qk._capture.aten import canonical
from qk._text import suggestion
from qk.quantization._op_schemas import OP_SCHEMAS
from qk.quantization.config._entries import Entries
from qk.quantization.config._keys import ALL, matching, type_name
from qk.quantization.config._kv_cache import KVCacheQuantConfig
from qk.quantization.config._module_config import MODULE_SPECS, ModuleQuantizerConfig
from qk.quantization.config._roles import modules_with, stacks_of
from qk.quantization.config.quantization_config import ExecutionMode, QuantizerConfig
from qk.quantization.spec import QuantizationSpec


class OpConfig(NamedTuple):
    """What holds for one op."""

    config: ModuleQuantizerConfig | None  # with the op's specs and its module's schedule; None means float
    is_named: bool = False  # by op_type_config or op_name_config
    is_wanted: bool = False  # by either of those, or by extra_ops


class ModuleSpec(NamedTuple):
    """An entry of a module_input_spec, module_output_spec or module_state_spec."""

    spec: QuantizationSpec | None
    config: ModuleQuantizerConfig


class _Override(NamedTuple):
    label: str
    config: ModuleQuantizerConfig | None
    matches: list[nn.Module]


class ModuleConfigs(dict[str, ModuleQuantizerConfig | None]):
    """The config for each module, by every name that it has; the model's own is "". None means float.

    A selector that matches nothing is a ValueError.
    """

    def __init__(self, config: QuantizerConfig, model: nn.Module) -> None:
        config = config._checked()
        modules = dict(model.named_modules(remove_duplicate=False))
        # The weakest comes first.
        overrides = [
            *_by_role(config, modules),
            *_by_type(config, modules.values()),
            *_by_name(config, modules),
        ]
        configs = list(filter(None, [config.global_config, *(override.config for override in overrides)]))
        _check_parameter_names([each for own in configs for each in (own, *own._op_configs())], model)

        winners = {
            covered: each for each in overrides for match in each.matches for covered in match.modules()
        }
        super().__init__(dict.fromkeys(modules, config.global_config))
        self.update({name: winners[m].config for name, m in modules.items() if m in winners})
        self.global_config = config.global_config
        self._labels = {name: winners[m].label for name, m in modules.items() if m in winners}
        self.warnings, in_force = list[str](), set(self._labels.values())
        self._extra_ops = Entries(dict.fromkeys(config.extra_ops), "extra_ops")
        self._watched = [self._extra_ops, *_watch(config.global_config, "global_config")]
        self._watched += (
            found for o in overrides if o.label in in_force for found in _watch(o.config, o.label)
        )
        self.caches = Entries(config.kv_cache_quant_configs, "kv_cache_quant_configs")
        self._of_caches = [self.caches]
        for op, cache in self.caches.items():
            self._of_caches += _watch(cache.op_quantizer_config, f"kv_cache_quant_configs[{op!r}]")
        self._derived: dict[Hashable, ModuleQuantizerConfig] = {}
        self._levels: dict[int, tuple[bool, bool, int]] = {}

        # The module specs are for the very modules that a selector matches, and not for their children.
        matched = {m: each.config for each in overrides for m in each.matches if winners[m] is each}
        self._selected = {name: own for name, m in modules.items() if (own := matched.get(m))}
        self.experts: dict[str, ModuleQuantizerConfig] = {}  # the config that each mixture's came with
        for name, module in modules.items() if config.execution_mode is ExecutionMode.EAGER else ():
            if (own := self[name]) and not own.module_state_spec and (stacks := _stack_specs(own, module)):
                self._select_stacks(name, own, stacks)
        self._states = {
            id(tensor): (name, attribute)
            for name, own in self._selected.items()
            for attribute, tensor in chain(modules[name]._parameters.items(), modules[name]._buffers.items())
            # A buffer is left out of "*", since its module may be updating it.
            if attribute in own.module_state_spec
            or (ALL in own.module_state_spec and isinstance(tensor, nn.Parameter))
        }

        scheduled = config.global_config is not None and config.global_config.qat_schedule is not None
        for label, own, matches in overrides:
            if label not in in_force:
                self.warnings.append(
                    f"{label} has no effect: {winners[matches[0]].label} beats it. The last match wins, "
                    "names before types"
                )
            elif scheduled and own is not None and own.qat_schedule is None and own._has_specs():
                self.warnings.append(
                    f"{label} has no qat_schedule, and an override does not inherit the global one: its "
                    "modules will observe and fake-quantize from the first step. Give it one of its own"
                )

    def _select_stacks(self, name: str, own: ModuleQuantizerConfig, stacks: dict[str, Any]) -> None:
        """Which op reads an expert's weights depends on how it is run, so the spec goes on the weights."""
        edges = {
            field: getattr(self._selected[name], field) for field in MODULE_SPECS if name in self._selected
        }
        selected = _only(qat_schedule=own.qat_schedule, **edges | {"module_state_spec": stacks})
        self._watched += _watch(selected, name)
        self.experts[name], self._selected[name] = own, selected
        if self.has_role(name):  # which means no other op in the module
            self[name] = selected

    def has_own(self, module: str) -> bool:
        """Whether a selector names this module, and not just something around it."""
        return self[module] is not self[module.rpartition(".")[0]]

    def has_role(self, module: str) -> bool:
        return self._labels.get(module, "").startswith("module_role_configs")

    def for_op(self, module: str, function: str, name: str) -> OpConfig:
        """For a call of a torch function. Its name beats its type, which beats the module's own specs."""
        config = self[module]
        if (op := self.caches.first_of(canonical(function))) is not None:
            return OpConfig(self._for_cache(self.caches[op], config), True, True)
        if config is None:
            return OpConfig(None)
        types = canonical(function), *([OP_SCHEMAS[function].kind] if function in OP_SCHEMAS else [])
        is_extra = (key := self._extra_ops.first_of(*types)) is not None and self._extra_ops[key] is None
        by_name: Any = config.op_name_config
        by_type: Any = config.op_type_config
        found = (by_type, by_type.first_of(*types)), (by_name, by_name.last_matching(name))
        named = [(level, entries[key]) for level, (entries, key) in enumerate(found, 1) if key is not None]
        if not named:
            return OpConfig(config, False, is_extra)
        level, own = named[-1]
        return OpConfig(own and self._derive(config, False, level, id(own), **dict(own)), True, True)

    def _for_cache(
        self, cache: KVCacheQuantConfig, own: ModuleQuantizerConfig | None
    ) -> ModuleQuantizerConfig:
        schedule = next(
            filter(None, (each and each.qat_schedule for each in (cache, own, self.global_config))), None
        )
        specs = dict(cache.op_quantizer_config) | {"qat_schedule": schedule}
        return self._derive(_only(), True, 3, (id(cache), id(schedule)), **specs)

    def wanted_types(self, module: str) -> list[str]:
        """The types of op that are named for this module."""
        return [] if (config := self[module]) is None else [*self._extra_ops, *config.op_type_config]

    def has_edge_specs(self, module: str) -> bool:
        own = self._selected.get(module)
        return own is not None and bool(own.module_input_spec or own.module_output_spec)

    def module_spec(self, module: str, role: str, key: int | str) -> ModuleSpec | None:
        """The module's entry for one "input", "output" or "state" of its own, if it has one."""
        if (own := self._selected.get(module)) is None:
            return None
        entries: Entries = getattr(own, f"module_{role}_spec")
        if (key := entries.first_of(key, ALL)) is None:
            return None
        return ModuleSpec(entries[key], self._derive(own, True, 0, None))

    def state_spec(self, tensor: Tensor | None) -> ModuleSpec | None:
        """The same for a parameter or buffer, under any of its names."""
        module, attribute = self._states.get(id(tensor), (None, ""))
        return None if tensor is None or module is None else self.module_spec(module, "state", attribute)

    def rank(self, config: ModuleQuantizerConfig) -> tuple[bool, bool, int]:
        """Where two specs meet: a module's beats any op's, then a selector's wins, then a named op's."""
        return self._levels.get(id(config), (False, config != self.global_config, 0))

    def _derive(
        self, base: ModuleQuantizerConfig, of_module: bool, level: int, source: Hashable, **specs: Any
    ) -> ModuleQuantizerConfig:
        if (key := (id(base), source)) not in self._derived:
            derived = self._derived[key] = ModuleQuantizerConfig.model_construct(**dict(base) | specs)
            self._levels[id(derived)] = of_module, base != self.global_config, level
        return self._derived[key]

    def unused_entries(self) -> list[str]:
        return [warning for entries in self._watched for warning in entries.unused()]

    def expect_caches(self) -> None:
        """A cache that stayed float unnoticed would make the whole run worthless."""
        for complaint in (each for entries in self._of_caches for each in entries.unused()):
            hint = '. A model of transformers needs attn_implementation="sdpa"'
            raise ValueError(complaint + hint * ("scaled_dot_product_attention" in self.caches))

    def idle_overrides(self, quantized: Iterable[str]) -> list[str]:
        """Those that have specs and are in force, but on none of these modules."""
        with_specs = {
            label for name, label in self._labels.items() if (own := self[name]) and own._has_specs()
        }
        return sorted(with_specs - {self._labels.get(name) for name in quantized})


def _only(**fields: Any) -> ModuleQuantizerConfig:
    return ModuleQuantizerConfig(op_input_spec={}, op_output_spec={}, op_state_spec={}, **fields)


def _watch(config: Any, label: str) -> Iterator[Entries]:
    """Has the config's dicts note their use. Of an op's specs, only an index is sure to be meant."""
    for field in ("op_input_spec", "op_output_spec", "op_type_config", "op_name_config", *MODULE_SPECS):
        if hasattr(config, field):
            entries = vars(config)[field] = Entries(getattr(config, field), f"{label}.{field}")
            yield entries
            if field in ("op_input_spec", "op_output_spec"):
                entries.get(ALL)
            elif field not in MODULE_SPECS:
                for key, own in entries.items():
                    yield from _watch(own, f"{entries.label}[{key!r}]")


def _by_role(config: QuantizerConfig, modules: dict[str, nn.Module]) -> Iterator[_Override]:
    for role, override in config.module_role_configs.items():
        if not (matches := modules_with(role, modules)):
            raise ValueError(f"module_role_configs: the model has no {role}")
        yield _Override(f"module_role_configs[{role!r}]", override, matches)


def _stack_specs(config: ModuleQuantizerConfig, module: nn.Module) -> dict[str, QuantizationSpec]:
    specs = config.op_state_spec
    found = {name: specs.get(name, specs.get("weight", specs.get(ALL))) for name in stacks_of(module)}
    return {name: spec for name, spec in found.items() if spec}


def _by_type(config: QuantizerConfig, modules: Iterable[nn.Module]) -> Iterator[_Override]:
    typed = [(_own_type(module), module) for module in modules]
    for selector, override in config.module_type_configs.items():
        matches = [module for kind, module in typed if selector in _spellings(kind)]
        if not matches:
            known = [name for kind, _ in typed for name in _spellings(kind)]
            heirs = [
                type_name(kind) for kind, _ in typed if any(selector in _spellings(b) for b in kind.mro())
            ]
            hint = (
                f"; a subclass needs its own entry, as {heirs[0]!r} does"
                if heirs
                else suggestion(selector, known)
            )
            raise ValueError(f"module_type_configs: the model has no module of type {selector!r}{hint}")
        yield _Override(f"module_type_configs[{selector!r}]", override, matches)


def _own_type(module: nn.Module) -> type:
    """A parametrization and `fully_shard` each give a module a subclass of that."""
    kind: type = type_before_parametrizations(module)
    return kind.__bases__[-1] if kind.__bases__[0].__name__ == "FSDPModule" else kind


def _spellings(kind: type) -> list[str]:
    """A class's name, alone and under each package that may export it: "torch.nn.Linear", for one."""
    packages = kind.__module__.split(".")
    return [".".join([*packages[:depth], kind.__qualname__]) for depth in range(len(packages) + 1)]


def _by_name(config: QuantizerConfig, modules: dict[str, nn.Module]) -> Iterator[_Override]:
    for pattern, override in config.module_name_configs.items():
        matches = [modules[name] for name in matching(pattern, modules)]
        if not matches:
            hint = suggestion(pattern, filter(None, modules))
            raise ValueError(f"module_name_configs: {pattern!r} matches no module's whole name{hint}")
        yield _Override(f"module_name_configs[{pattern!r}]", override, matches)


def _check_parameter_names(configs: list[Any], model: nn.Module) -> None:
    known = {"weight"}  # the default names it, whatever the model
    for module in model.modules():
        # A TorchScript module's tables have keys(), but cannot be iterated.
        known.update(module._parameters.keys(), module._buffers.keys())
        known.update(getattr(module, "parametrizations", ()))
    for config in configs:
        for name in config.op_state_spec:
            if name != ALL and name not in known:
                hint = suggestion(name.rpartition(".")[2], sorted(known))
                raise ValueError(f"op_state_spec: no module has a parameter or buffer called {name!r}{hint}")
