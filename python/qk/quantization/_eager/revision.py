"""The weights that only one version of the checkpoint format rounds.

Version 1 rounds norms' gains, routers and LoRA adapters under a config for weights only. Version 2 rounds the
stacks of a mixture's experts.
"""

from __future__ import annotations

from qk.quantization._eager.planner import EagerPlanner
from qk.quantization._eager.quantizers import Weight
from qk.quantization._placement import Revised, Site
from qk.quantization.config._roles import is_adapter, why_spared


def revised_sites(planner: EagerPlanner, storable: list[Weight]) -> list[Revised]:
    """It also notes why version 2 leaves a weight float."""
    configs, found = planner.configs, []
    weights: dict[Site, dict[Weight, str]] = {}
    for (name, site), weight in planner.weights.items():
        weights.setdefault(site, {})[weight] = name.module
    spare = {id(weight.quantizer): weight for weight in storable}
    for site, owners in weights.items():
        everywhere = list({*owners, *([spare[id(site.quantizer)]] if id(site.quantizer) in spare else [])})
        reasons = [_why_float(name, planner) for name in owners.values()]
        if all(reasons):
            planner.left_float[site.owners[0]] = str(reasons[0])
            found.append(Revised(site, 1, everywhere))
        elif all(name in configs.experts and not configs.has_role(name) for name in owners.values()):
            found.append(Revised(site, 2, everywhere))
    return found


def _why_float(module: str, planner: EagerPlanner) -> str | None:
    """A selector that names a norm or a router is obeyed. One for nn.Linear does not mean adapters."""
    config = planner.configs[module]
    if config is None or config._has_specs(weights=False) or config.module_state_spec:
        return None
    if planner.configs.has_own(module) and not is_adapter(module):
        return None
    return why_spared(module, planner.modules)
