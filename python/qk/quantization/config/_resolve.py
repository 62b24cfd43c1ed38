"""Applying a config's selectors to a model."""

from __future__ import annotations

import inspect
import re
import traceback
import warnings
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from qk.quantization._names import suggestion
from qk.quantization.config.quantization_config import ModuleQuantizerConfig, QuantizerConfig, type_name
from qk.quantization.spec import QuantizationSpec

_LAST_INDEX = {"op_input_spec": 2, "op_output_spec": 0}


class _Override(NamedTuple):
    label: str
    config: ModuleQuantizerConfig | None
    matches: list[nn.Module]


def resolve(config: QuantizerConfig, model: nn.Module) -> dict[str, ModuleQuantizerConfig | None]:
    """The config for each module, by every name that it has; the model's own is "". None means float.

    A selector that matches nothing is a ValueError. An override that drops the global schedule warns, so
    call this once for each `prepare()`.
    """
    config = config._checked()
    modules = dict(model.named_modules(remove_duplicate=False))
    overrides = _overrides(config, modules)
    configs = [config.global_config, *(override.config for override in overrides)]
    _check_parameter_names(configs, model)
    _warn_of_absent_indices(configs)

    winners = _winners(overrides)
    in_force = {override.label for override in winners.values()}
    for override in overrides:
        if override.label not in in_force:
            winner = winners[id(override.matches[0])].label
            _warn(
                f"{override.label} has no effect: {winner} beats it. The last match wins, names before types"
            )
        elif _drops_schedule(override.config, config.global_config):
            _warn(
                f"{override.label} has no qat_schedule, and an override does not inherit the global one: its "
                "modules will observe and fake-quantize from the first step. Give it a schedule of its own"
            )
    return {
        name: winners[id(module)].config if id(module) in winners else config.global_config
        for name, module in modules.items()
    }


def idle_overrides(config: QuantizerConfig, model: nn.Module, quantized: Iterable[str]) -> list[str]:
    """Those that have specs and are in force, but on none of the modules that are named in `quantized`."""
    modules = dict(model.named_modules(remove_duplicate=False))
    winners = _winners(_overrides(config._checked(), modules))
    served = {winner.label for name in quantized if (winner := winners.get(id(modules[name])))}
    return sorted({winner.label for winner in winners.values() if _has_specs(winner.config)} - served)


def input_spec(config: ModuleQuantizerConfig | None, index: int) -> QuantizationSpec | None:
    return None if config is None else _entry(config.op_input_spec, index)


def output_spec(config: ModuleQuantizerConfig | None, index: int = 0) -> QuantizationSpec | None:
    return None if config is None else _entry(config.op_output_spec, index)


def state_spec(config: ModuleQuantizerConfig | None, name: str) -> QuantizationSpec | None:
    """`name` is a parameter's or buffer's name within its own module, such as "weight"."""
    return None if config is None else _entry(config.op_state_spec, name)


def _entry(specs: dict[Any, QuantizationSpec | None], key: int | str) -> QuantizationSpec | None:
    return specs.get(key, specs.get("*"))


def _overrides(config: QuantizerConfig, modules: dict[str, nn.Module]) -> list[_Override]:
    """The weakest first."""
    return [*_by_type(config, modules.values()), *_by_name(config, modules)]


def _winners(overrides: list[_Override]) -> dict[int, _Override]:
    """By the id of each module that any of them covers."""
    return {
        id(covered): override
        for override in overrides
        for match in override.matches
        for covered in match.modules()
    }


def _by_type(config: QuantizerConfig, modules: Iterable[nn.Module]) -> Iterator[_Override]:
    typed = [(type_before_parametrizations(module), module) for module in modules]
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


def _spellings(kind: type) -> list[str]:
    """A class's name, alone and under each package that may export it: "torch.nn.Linear", for one."""
    packages = kind.__module__.split(".")
    return [".".join([*packages[:depth], kind.__qualname__]) for depth in range(len(packages) + 1)]


def _by_name(config: QuantizerConfig, modules: dict[str, nn.Module]) -> Iterator[_Override]:
    for pattern, override in config.module_name_configs.items():
        matches = [module for name, module in modules.items() if re.fullmatch(pattern, name)]
        if not matches:
            hint = suggestion(pattern, filter(None, modules))
            raise ValueError(f"module_name_configs: {pattern!r} matches no module's whole name{hint}")
        yield _Override(f"module_name_configs[{pattern!r}]", override, matches)


def _check_parameter_names(configs: list[ModuleQuantizerConfig | None], model: nn.Module) -> None:
    known = {"weight"}  # the default names it, whatever the model
    for module in model.modules():
        # A TorchScript module's tables have keys(), but cannot be iterated.
        known.update(module._parameters.keys(), module._buffers.keys())
        known.update(getattr(module, "parametrizations", ()))
    for config in filter(None, configs):
        for name in config.op_state_spec:
            if name != "*" and name not in known:
                hint = suggestion(name.rpartition(".")[2], sorted(known))
                raise ValueError(f"op_state_spec: no module has a parameter or buffer called {name!r}{hint}")


def _warn_of_absent_indices(configs: list[ModuleQuantizerConfig | None]) -> None:
    for field, last in _LAST_INDEX.items():
        keys = {key for config in filter(None, configs) for key in getattr(config, field)}
        if absent := sorted(key for key in keys - {"*"} if key > last):
            _warn(f"{field} has an entry for {absent[0]}, but no built-in op has an index above {last}")


def _drops_schedule(override: ModuleQuantizerConfig | None, beaten: ModuleQuantizerConfig | None) -> bool:
    if override is None or beaten is None or beaten.qat_schedule is None or override.qat_schedule is not None:
        return False
    return _has_specs(override)


def _has_specs(config: ModuleQuantizerConfig | None) -> bool:
    specs = () if config is None else (config.op_input_spec, config.op_output_spec, config.op_state_spec)
    return any(spec is not None for by_key in specs for spec in by_key.values())


def _warn(message: str) -> None:
    """At the line outside qk that called `prepare()`."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    inside = takewhile(lambda frame: frame.f_globals.get("__name__", "").startswith("qk."), frames)
    warnings.warn(message, stacklevel=1 + sum(1 for _ in inside))
