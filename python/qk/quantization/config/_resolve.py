"""Applying a config's selectors to a model."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from qk._text import suggestion
from qk.quantization.config._schedule import QATSchedule
from qk.quantization.config.quantization_config import ModuleQuantizerConfig, QuantizerConfig, type_name

_LAST_INDEX = {"op_input_spec": 2, "op_output_spec": 0}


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
        overrides = [*_by_type(config, modules.values()), *_by_name(config, modules)]  # the weakest first
        configs = list(filter(None, [config.global_config, *(override.config for override in overrides)]))
        _check_parameter_names(configs, model)

        winners = {
            covered: each for each in overrides for match in each.matches for covered in match.modules()
        }
        super().__init__(dict.fromkeys(modules, config.global_config))
        self.update({name: winners[m].config for name, m in modules.items() if m in winners})
        self.global_config = config.global_config
        self._labels = {name: winners[m].label for name, m in modules.items() if m in winners}
        self.warnings, in_force = list(_absent_indices(configs)), set(self._labels.values())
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

    def has_own(self, module: str) -> bool:
        """Whether a selector names this module, and not just something around it."""
        return self[module] is not self[module.rpartition(".")[0]]

    def schedule_of(self, module: str) -> QATSchedule | None:
        return None if (config := self[module]) is None else config.qat_schedule

    def idle_overrides(self, quantized: Iterable[str]) -> list[str]:
        """Those that have specs and are in force, but on none of these modules."""
        with_specs = {
            label for name, label in self._labels.items() if (own := self[name]) and own._has_specs()
        }
        return sorted(with_specs - {self._labels.get(name) for name in quantized})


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


def _check_parameter_names(configs: list[ModuleQuantizerConfig], model: nn.Module) -> None:
    known = {"weight"}  # the default names it, whatever the model
    for module in model.modules():
        # A TorchScript module's tables have keys(), but cannot be iterated.
        known.update(module._parameters.keys(), module._buffers.keys())
        known.update(getattr(module, "parametrizations", ()))
    for config in configs:
        for name in config.op_state_spec:
            if name != "*" and name not in known:
                hint = suggestion(name.rpartition(".")[2], sorted(known))
                raise ValueError(f"op_state_spec: no module has a parameter or buffer called {name!r}{hint}")


def _absent_indices(configs: list[ModuleQuantizerConfig]) -> Iterator[str]:
    for field, last in _LAST_INDEX.items():
        keys = {key for config in configs for key in getattr(config, field)}
        if absent := sorted(key for key in keys - {"*"} if key > last):
            yield f"{field} has an entry for {absent[0]}, but no built-in op has an index above {last}"
