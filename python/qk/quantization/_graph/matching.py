"""Finds the registered patterns in the eval graph, and has each match annotate it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from torch import fx

from qk._capture import CapturedModel
from qk._capture.aten import ACTIVATIONS, LAYERS, arguments_of, is_in_place, name_of, readers_of
from qk._capture.modes import Modes
from qk.quantization._graph import runtime_ops
from qk.quantization._graph.annotation import (
    annotate_by_schema,
    annotate_inputs,
    annotate_output,
    annotation,
    is_any_annotated,
    mark_nodes_as_annotated,
)
from qk.quantization._graph.module_specs import apply_module_specs
from qk.quantization._graph.pt2e import Q_ANNOTATION_KEY, adopt
from qk.quantization._graph.sharing import kept_inputs
from qk.quantization._op_schemas import OP_SCHEMAS, OTHER
from qk.quantization.config import ModuleQuantizerConfig
from qk.quantization.config._resolve import ModuleConfigs, OpConfig
from qk.quantization.patterns import (
    AnnotationPatternRegistry,
    BaseAnnotationPattern,
    BuiltInPattern,
    can_match,
)


def annotate(captured: CapturedModel, configs: ModuleConfigs, for_runtime: bool) -> None:
    """The longest match comes first; of two as long, that of the pattern registered last."""
    ops: dict[fx.Node, OpConfig] = {}
    for node in captured.graph.nodes:
        module, op = node.meta["module"], name_of(node)
        ops[node] = configs.for_op(module, op, node.name) if op else OpConfig(configs[module])
        node.meta["config"] = ops[node].config
        if op == "batch_norm":
            node.meta["why_unfoldable"] = _why_unfoldable(node, captured.modes)
    model = captured.graph_module()
    matches = [
        (match, patterns.get_annotator_func())
        for key, patterns in reversed(AnnotationPatternRegistry.REGISTRY.items())
        if not (for_runtime and issubclass(patterns, BuiltInPattern))
        for match in _matches_of(key, patterns, model)
    ]
    for node in ops if for_runtime else ():
        matches += ((match, runtime_ops.annotate_match) for match in runtime_ops.matches_at(node))
    matches += [
        (match, _annotate_wanted) for node in ops if ops[node].is_wanted for match in _starting_at(node)
    ]
    keeping_range = frozenset(filter(kept_inputs, captured.graph.nodes))

    def has_own_config(node: fx.Node) -> bool:
        return ops[node].is_named or configs.has_own(node.meta["module"])

    for match, annotator in sorted(matches, key=lambda found: -len(found[0])):
        # A match has the config of its first op, but takes in nothing that was set to None by name or type.
        config, last = ops[match[0]].config, match[-1]
        if config is None or any(ops[node].config is None and has_own_config(node) for node in match):
            continue
        was_free = not annotation(last).match
        annotator(match, config, keeping_range)
        adopt(match, config)
        # A config given to the activation or batch norm that ends a match is about the match's output.
        if was_free and annotation(last).match and ops[last].config is not config and has_own_config(last):
            annotation(last).output = None
            annotate_output(last, ops[last].config)
    if stray := [node.name for node in ops if Q_ANNOTATION_KEY in node.meta]:
        raise ValueError(f"an annotator annotated {stray[0]}, which is not in its match")
    apply_module_specs(captured.graph, captured.model, configs)


def _starting_at(node: fx.Node) -> Iterator[list[fx.Node]]:
    """The matches of an op that a config asks for. Runtimes fuse an activation into a product."""
    name, readers = name_of(node), readers_of(node)
    # A sparse gradient could not pass through a quantizer, and a table with a max_norm is written to.
    if name == "embedding" and (arguments_of(node)["sparse"] or node.all_input_nodes[0].meta["mutated"]):
        return
    if can_match(node):
        yield [node]
        is_product = name == "einsum" or OP_SCHEMAS.get(name, OTHER).kind == "matmul"
        if is_product and len(readers) == 1 and name_of(readers[0]) in ACTIVATIONS and can_match(readers[0]):
            yield [node, *readers]


def _annotate_wanted(
    match: list[fx.Node], config: ModuleQuantizerConfig, shared: Collection[fx.Node]
) -> None:
    if is_any_annotated(match):
        return
    node = match[0]
    has_schema = name_of(node) in OP_SCHEMAS.keys() - LAYERS
    (annotate_by_schema if has_schema else annotate_inputs)(node, config)
    if not (node in shared and annotation(node).inputs):  # else it keeps its input's quantizer
        annotate_output(match[-1], config)
    mark_nodes_as_annotated(match)


def _matches_of(
    key: str, patterns: type[BaseAnnotationPattern], model: fx.GraphModule
) -> Iterator[list[fx.Node]]:
    for pattern in patterns.generate_patterns():
        found = patterns.match_single_pattern(model, pattern)
        for match in found.values() if isinstance(found, Mapping) else found:
            if not (isinstance(match, list | tuple) and match and all(isinstance(n, fx.Node) for n in match)):
                raise ValueError(f"pattern {key!r}: a match must be a list of graph nodes, not {match!r}")
            yield list(match)


def _why_unfoldable(norm: fx.Node, modes: Modes) -> str | None:
    arguments = arguments_of(norm)
    layer = arguments["input"]
    if name_of(layer) not in LAYERS:
        return "no convolution or linear layer is right before it"
    if arguments["running_mean"] is None or arguments["training"]:
        return "it uses each batch's statistics even in eval mode"
    if not all(operand.meta["constant"] for node in (layer, norm) for operand in node.all_input_nodes[1:]):
        return "its parameters, or the layer's, depend on the input"
    # A layer's output has as many dimensions as its weight just when the channels are its second.
    if len(layer.meta["shape"]) != len(arguments_of(layer)["weight"].meta["shape"]):
        return "it does not normalize the layer's output channels"
    for twins in modes.twins:
        if layer in twins and readers_of(twins[layer]) != [twins.get(norm)]:
            return "something else also reads the layer's output"
    if any(x.meta["mutated"] for x in layer.all_input_nodes) and any(
        is_in_place(node) for node in norm.graph.nodes if layer < node < norm
    ):
        return "something writes to the layer's input before the batch norm runs"
    if layer.meta["contexts"] != norm.meta["contexts"]:
        return "it is in another no_grad or autocast block than the layer"
    return None
