"""The specs for a module's own inputs, outputs and state. They overrule what the patterns asked for."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch import fx, nn

from qk._capture.aten import LAYERS, arguments_of, is_float, name_of, operands_of, readers_of
from qk._paths import fetch, joined
from qk.quantization._graph.annotation import Request, annotation, as_weight, state_name
from qk.quantization._op_schemas import EMBEDDING
from qk.quantization.config._resolve import ModuleConfigs, ModuleSpec


def apply_module_specs(graph: fx.Graph, model: nn.Module, configs: ModuleConfigs) -> None:
    calls: dict[tuple[str, str], dict[fx.Node, None]] = defaultdict(dict)  # the ops of each, in order
    for node in graph.nodes:
        if node.op == "call_function":
            for module, call in node.meta["calls"]:
                if configs.has_edge_specs(module):
                    calls[module, call][node] = None
            _apply_to_state(node, model, configs)
    for (module, _), inside in calls.items():  # an inner module comes later, and so wins
        _apply_to_edges(graph, module, inside, configs)


def _apply_to_edges(
    graph: fx.Graph, module: str, inside: dict[fx.Node, None], configs: ModuleConfigs
) -> None:
    """A graph has lost a submodule's signature, so its tensors are numbered in the order of their use."""
    inputs = [
        x for node in inside for x in node.all_input_nodes if x not in inside and not x.meta["constant"]
    ]
    outputs = [node for node in inside if not inside.keys() >= set(readers_of(node))]
    if not module:
        inputs, outputs = graph.find_nodes(op="placeholder"), operands_of(graph.output_node())
    for role, values in (("input", inputs), ("output", outputs)):
        for index, value in enumerate(x for x in dict.fromkeys(values) if "dtype" in x.meta):
            if is_float(value) and (entry := configs.module_spec(module, role, index)):
                name = joined(module, f"{role}_{index}" if index else role)
                if role == "output":
                    annotation(value).output = _request(entry, value, role, name=name)
                for reader in readers_of(value) if role == "input" else ():
                    if reader in inside:
                        _set_input(reader, value, _request(entry, reader, role, name=name))


def _apply_to_state(node: fx.Node, model: nn.Module, configs: ModuleConfigs) -> None:
    if name_of(node) == "batch_norm":  # it is folded, or else called as a module
        return
    weight = arguments_of(node)["weight"] if name_of(node) in LAYERS else None
    for value in filter(is_float, node.all_input_nodes):
        if state_name(value):
            entry = configs.state_spec(fetch(model, value.target))
        else:  # pruning or a parametrization may compute a layer's weight
            entry = configs.module_spec(node.meta["module"], "state", "weight") if value is weight else None
        if entry is not None and value is weight:
            annotation(node).weight = _request(entry, node, "weight", is_weight=True)
        elif entry is not None:
            axes = getattr(annotation(node).inputs.get(value), "axes", None)
            if name_of(node) == "embedding":  # by its axes, a table finds the layer that it is tied to
                axes = as_weight(EMBEDDING, 1, value)[1]
            _set_input(node, value, _request(entry, node, state_name(value), is_weight=True, axes=axes))


def _request(entry: ModuleSpec, node: fx.Node, role: str, **fields: Any) -> Request | None:
    return None if entry.spec is None else Request(entry.spec, entry.config, node, role, **fields)


def _set_input(reader: fx.Node, value: fx.Node, request: Request | None) -> None:
    annotation(reader).inputs.pop(value, None)
    if request is not None:
        annotation(reader).inputs[value] = request
