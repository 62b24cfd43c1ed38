"""Puts quantizers into a model, in place."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from qk.quantization._eager.interception import InterceptedForward
from qk.quantization._eager.ops import EMBEDDING, layer_op
from qk.quantization._eager.planner import Planner
from qk.quantization._eager.scope import Scope, Weight
from qk.quantization._eager.state import Holder, nearest
from qk.quantization._eager.survey import Survey
from qk.quantization._placement import Placement, Site, joined
from qk.quantization.config import QuantizerConfig
from qk.quantization.config._resolve import state_spec

_SHELF = "_qk"
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class Shelf(nn.Module):
    """Makes a module's quantizers its descendants. Code that calls each of its children gets the identity."""

    def forward(self, x: Any) -> Any:
        return x


@dataclass
class EagerPlacement(Placement):
    scopes: dict[str, Scope] = field(default_factory=dict)
    # The weights that the model only ever reads through one quantizer, so that integers can replace them.
    storable: list[Weight] = field(default_factory=list)

    def install(self) -> None:
        modules = dict(self.model.named_modules())
        for site in self.sites:
            _shelve(site, modules[site.owners[0]])
        for name, scope in self.scopes.items():
            InterceptedForward(modules[name], scope).install()


def is_prepared(model: nn.Module) -> bool:
    return any(isinstance(vars(module).get("forward"), InterceptedForward) for module in model.modules())


def has_fx_graph(model: nn.Module) -> bool:
    """A GraphModule is copied by rebuilding it from its graph, which knows nothing of the quantizers."""
    return any(isinstance(module, torch.fx.GraphModule) for module in model.modules())


def place(model: nn.Module, config: QuantizerConfig, example_inputs: tuple[Any, ...]) -> EagerPlacement:
    """Runs the example, which the new quantizers observe. The model is not changed until `install`."""
    if any(isinstance(m, torch._dynamo.OptimizedModule) or m._compiled_call_impl for m in model.modules()):
        raise ValueError("the model is compiled: prepare it first, then give it to torch.compile")
    planner = Planner(model, config)
    survey = Survey(model, planner.plan)
    survey.run(example_inputs)
    _plan_skipped_layers(planner, survey)
    planner.tie_embeddings()
    if has_fx_graph(model):
        warnings.warn(
            "a torch.fx.GraphModule loses its eager-mode quantizers when it is copied or pickled, and "
            "cannot be finalized. Prepare the module that it was traced from, or use graph mode",
            stacklevel=4,
        )
    return EagerPlacement(
        model,
        list(planner.sites.values()),
        left_float=_left_float(planner, survey),
        scopes=planner.scopes,
        storable=_storable(planner, survey),
    )


def _plan_skipped_layers(planner: Planner, survey: Survey) -> None:
    """A layer on a branch that the example did not take gets its quantizers all the same."""
    unobserved = []
    for name, layer in planner.modules.items():
        op = layer_op(layer)
        if op is None or name in survey.ran or any(map(nn.parameter.is_lazy, layer.parameters())):
            continue
        if op is not EMBEDDING and (uses := planner.uses.get(Holder(name, "weight"))):
            # Its parent passes its weight to an op, as MultiheadAttention does, and may never call it.
            planner.scopes[name].candidates[op.kind] = {1: list(filter(None, uses))}
            continue
        call = survey.imagine_layer(name, layer, op)
        for index, (held, _) in call.weights.items():
            held.quantize(getattr(layer, "weight" if index == 1 else "bias").detach(), transposed=False)
        if any(q is not None and not q.is_dynamic for q in (*call.inputs.values(), call.output)):
            unobserved.append(name)
    if unobserved:
        warnings.warn(
            f"the example did not run {', '.join(unobserved)}: their activations have no range, and will be "
            "rounded to whole numbers until calibration or training reaches them",
            stacklevel=4,
        )


def _left_float(planner: Planner, survey: Survey) -> dict[str, str]:
    reasons = dict(planner.left_float)
    for name, function in survey.float_products:
        if planner.scopes[name].quantizes_activations:
            reasons[joined(name, function)] = "eager mode does not quantize this op"
    owners = {owner for site in planner.sites.values() for owner in site.owners}
    for name, module in planner.modules.items():
        matrices = [
            Holder(name, attribute)
            for attribute, parameter in module.named_parameters(recurse=False)
            if nn.parameter.is_lazy(parameter) or parameter.dim() > 1 or attribute == "weight"
        ]
        for holder in matrices:
            if not any(planner.uses.get(holder, ())) and name not in reasons:
                label = name if name not in owners and len(matrices) == 1 else str(holder)
                if str(holder) not in reasons and not _feeds_quantized_weight(holder, planner):
                    reasons[label] = _why_float(holder, planner, survey)
    return reasons


def _feeds_quantized_weight(holder: Holder, planner: Planner) -> bool:
    """Whether it is what a parametrization, or pruning, makes a quantized layer's weight from."""
    layer = holder.module.removesuffix("parametrizations.weight").rstrip(".")
    scope = planner.scopes.get(layer)
    return bool(scope and scope.is_layer and any(1 in calls[0].weights for calls in scope.calls.values()))


def _why_float(holder: Holder, planner: Planner, survey: Survey) -> str:
    config, module = planner.configs[holder.module], planner.modules[holder.module]
    if config is None:
        return "its config is None"
    if isinstance(module, torch.jit.ScriptModule):
        return "it is TorchScript"
    if layer_op(module) is EMBEDDING and state_spec(config, "weight"):
        return "an embedding needs a config of its own, or a table tied to a quantized weight"
    if holder in planner.uses:
        return f"op_state_spec has no spec for {holder.attribute!r}"
    if holder.module in survey.ran:
        return f"{type(module).__name__} does not give it to an op that eager mode quantizes"
    return "the example gave it to no op that eager mode quantizes"


def _storable(planner: Planner, survey: Survey) -> list[Weight]:
    uses = {holder: list(weights) for holder, weights in planner.uses.items()}
    for module, tensor in survey.float_reads:
        if tensor in planner.holders:
            uses.setdefault(nearest(planner.holders[tensor], module), []).append(None)
    storable = []
    for holders in planner.holders.values():
        every_use = [use for holder in holders for use in uses.get(holder, ())]
        for holder in holders:
            # A name that nothing reads follows the names that it is tied to.
            own = uses.get(holder, every_use)
            quantizers = {use and use.quantizer for use in own}
            if len(quantizers) == 1 and (first := own[0]) is not None:
                spare = Weight(planner.modules[holder.module], holder.attribute, first.quantizer)
                storable.append(first if holder in uses else spare)
    return storable


def _shelve(site: Site, owner: nn.Module) -> None:
    # One more child would change a container's length, and its last element.
    host = next((module for module in owner.modules() if _can_host(module)), owner)
    if _SHELF not in host._modules:
        host.add_module(_SHELF, Shelf())
    shelf = host.get_submodule(_SHELF)
    key = site.name.removeprefix(site.owners[0]).lstrip(".").replace(".", "_") + "_quantizer"
    if host is not owner:
        key = f"outer_{key}"
    while hasattr(shelf, key):
        key += "_"
    shelf.add_module(key, site.quantizer)
    shelf.train(host.training)


def _can_host(module: nn.Module) -> bool:
    return not isinstance(module, (*_CONTAINERS, torch.jit.ScriptModule))
