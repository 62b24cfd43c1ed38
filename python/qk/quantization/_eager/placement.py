"""Puts quantizers into a model, in place."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from qk import _torch
from qk._paths import joined
from qk._training.sharded import SHARD_FIRST
from qk.quantization._eager.adapters import Adapters
from qk.quantization._eager.interception import InterceptedForward
from qk.quantization._eager.override import GuardedTrain, guard_modes
from qk.quantization._eager.planner import EagerPlanner, StateName, layer_op
from qk.quantization._eager.quantizers import Weight
from qk.quantization._eager.revision import revised_sites
from qk.quantization._eager.tracer import TracedOp, Tracer
from qk.quantization._op_schemas import EMBEDDING
from qk.quantization._placement import Operand, Placement, Site, Source, spec_for
from qk.quantization.config import QuantizerConfig

_CONTAINER = "_qk"
_CANNOT_HOST = (nn.Sequential, nn.ModuleList, nn.ModuleDict, torch.jit.ScriptModule)


class QuantizerContainer(nn.Identity):
    """Makes a module's quantizers its descendants. Code that calls each of its children gets the identity."""

    def __getattr__(self, name: str) -> Any:
        if name == "weight":  # row-parallel sharding asks each of a layer's descendants for it
            raise AttributeError(f"qk's quantizers have no weight. {SHARD_FIRST}")
        return super().__getattr__(name)


class EagerPlacement(Placement):
    """Runs the example, which the new quantizers observe. The model is not changed until `install`."""

    def __init__(
        self, model: nn.Module, config: QuantizerConfig, example: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        if any(map(_torch.is_compiled, model.modules())):
            raise ValueError("the model is compiled: prepare it first, then give it to torch.compile")
        super().__init__(model, config)
        planner = EagerPlanner(self)
        planner.plan_expert_inputs()
        tracer = Tracer(model, planner)
        tracer.run(example, keywords)
        if unobserved := _plan_skipped_layers(planner, tracer):
            self.warnings.append(
                f"the example did not run {', '.join(unobserved)}: their activations have no range, and "
                "will be rounded to whole numbers until calibration or training reaches them"
            )
        planner.tie_embeddings()
        # A GraphModule is copied by rebuilding it from its graph, which knows nothing of the quantizers.
        self.has_fx_graph = any(isinstance(module, torch.fx.GraphModule) for module in model.modules())
        if self.has_fx_graph:
            self.warnings.append(
                "a torch.fx.GraphModule loses its eager-mode quantizers when it is copied or pickled, and "
                "cannot be finalized. Prepare the module that it was traced from, or use graph mode"
            )
        self._explain_float(planner, tracer)
        self.quantizers, self.storable = planner.quantizers, _storable(planner, tracer)
        self.forwards: list[InterceptedForward] = []
        self._guards: list[GuardedTrain] = []

        self._attached = list(self.sites)
        self.revise([*revised_sites(planner, self.storable), *self.on_masks(tracer.on_masks)])
        quantized = {planner.modules[name] for site in self.sites for name in site.owners}
        self.adapters = Adapters(self, list(planner.weights.values()), quantized)
        if self.adapters.to_merge:
            self.version = self.newest_version = 2

    def install(self) -> None:
        modules = dict(self.model.named_modules())
        self._guards = guard_modes(self.model)
        self.adapters.install()
        for site in self._attached:
            _attach(site, modules[site.owners[0]])
        for name, quantizers in self.quantizers.items():
            edges = quantizers.at_edge if quantizers.edges else None
            if modules[name] not in self.adapters.to_merge:
                self.forwards.append(
                    InterceptedForward(modules[name], quantizers.handle, edges, self.save_codes)
                )

    def set_version(self, version: int) -> None:
        if version != self.version:
            super().set_version(version)
            self.adapters.set_merging(version > 1)

    def uninstall(self) -> None:
        self.adapters.uninstall()
        for forward in self.forwards:
            forward.remove()
        for guard in self._guards:
            guard.remove()
        for module in list(self.model.modules()):
            module._modules.pop(_CONTAINER, None)

    def _explain_float(self, planner: EagerPlanner, tracer: Tracer) -> None:
        reasons, owners = self.left_float, {owner for site in self.sites for owner in site.owners}
        for name, function in tracer.float_products:
            if planner.quantizers[name].quantizes_activations:
                reasons[joined(name, function)] = "eager mode does not quantize this op"
        for name, module in planner.modules.items():
            matrices = [
                StateName(name, attribute)
                for attribute, parameter in module.named_parameters(recurse=False)
                if nn.parameter.is_lazy(parameter) or parameter.dim() > 1 or attribute == "weight"
            ]
            for matrix in matrices:
                explained = name in reasons or str(matrix) in reasons
                if not (explained or any(planner.uses.get(matrix, ())) or _feeds_weight(matrix, planner)):
                    label = name if name not in owners and len(matrices) == 1 else str(matrix)
                    reasons[label] = _why_float(matrix, planner, tracer)


def _plan_skipped_layers(planner: EagerPlanner, tracer: Tracer) -> list[str]:
    """A layer on a branch that the example did not take gets its quantizers all the same.

    Returns those whose activations need a range.
    """
    unobserved = []
    layer: Any
    for name, layer in planner.modules.items():
        op = layer_op(layer)
        if op is None or name in tracer.ran or any(map(nn.parameter.is_lazy, layer.parameters())):
            continue
        if op is not EMBEDDING and (uses := planner.uses.get(StateName(name, "weight"))):
            # Its parent passes its weight to an op, as MultiheadAttention does, and may never call it.
            planner.quantizers[name].candidates[op.kind] = {1: list(filter(None, uses))}
            continue
        x = None if op is EMBEDDING else layer.weight.new_empty((0,) * layer.weight.dim())
        values: list[Any] = [x, layer.weight, getattr(layer, "bias", None)]
        function = f"{op.kind}{layer.weight.dim() - 2}d" if "conv" in op.kind else op.kind
        call = planner.plan(TracedOp(name, function, op.kind, 0, op, tracer.describe(name, values)))
        for index, (weight, _) in call.weights.items():
            weight.quantize(values[index].detach())
        if any(q is not None and not q.is_dynamic for q in (*call.inputs.values(), call.output)):
            unobserved.append(name)
    return unobserved


def _feeds_weight(matrix: StateName, planner: EagerPlanner) -> bool:
    """Whether it is what a parametrization, or pruning, makes a quantized layer's weight from."""
    layer = planner.quantizers.get(matrix.module.removesuffix("parametrizations.weight").rstrip("."))
    return bool(layer and layer.is_layer and any(1 in calls[0].weights for calls in layer.calls.values()))


def _why_float(matrix: StateName, planner: EagerPlanner, tracer: Tracer) -> str:
    config, module = planner.configs[matrix.module], planner.modules[matrix.module]
    if config is None:
        return "its config is None"
    if isinstance(module, torch.jit.ScriptModule):
        return "it is TorchScript"
    if layer_op(module) is EMBEDDING and spec_for(config, EMBEDDING, Operand(1, Source.PARAMETER)):
        return "an embedding needs a config of its own, extra_ops, or a table tied to a quantized weight"
    if matrix in planner.uses:
        return f"op_state_spec has no spec for {matrix.attribute!r}"
    if matrix.module in tracer.ran:
        return f"{type(module).__name__} does not give it to an op that eager mode quantizes"
    return "the example gave it to no op that eager mode quantizes"


def _storable(planner: EagerPlanner, tracer: Tracer) -> list[Weight]:
    """The weights that the model only ever reads through one quantizer, so that integers can replace them."""
    uses = {name: list(weights) for name, weights in planner.uses.items()}
    for module, tensor in tracer.float_reads:
        if tensor in planner.state_names:
            uses.setdefault(planner.nearest_name(tensor, module), []).append(None)
    storable = []
    for names in planner.state_names.values():
        every_use = [use for name in names for use in uses.get(name, ())]
        for name in names:
            own = uses.get(name, every_use)  # a name that nothing reads follows the names that it is tied to
            if len({use and use.quantizer for use in own}) == 1 and (first := own[0]) is not None:
                spare = Weight(planner.modules[name.module], name.attribute, first.quantizer)
                storable.append(first if name in uses else spare)
    return storable


def _attach(site: Site, owner: nn.Module) -> None:
    # One more child would change a container's length, and its last element.
    host = next((module for module in owner.modules() if not isinstance(module, _CANNOT_HOST)), owner)
    if _CONTAINER not in host._modules:
        host.add_module(_CONTAINER, QuantizerContainer())
    container = host.get_submodule(_CONTAINER)
    key = site.name.removeprefix(site.owners[0]).lstrip(".").replace(".", "_") + "_quantizer"
    key = key if host is owner else f"outer_{key}"
    while hasattr(container, key):
        key += "_"
    container.add_module(key, site.quantizer)
    container.train(host.training)
