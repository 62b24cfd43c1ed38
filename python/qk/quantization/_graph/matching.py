"""Finds the registered patterns in the eval graph, and has each match annotate it."""

from __future__ import annotations

from collections.abc import Iterator

from torch import fx

from qk._capture import CapturedModel
from qk._capture.aten import LAYERS, arguments_of, is_in_place, name_of, readers_of
from qk._capture.modes import Modes
from qk.quantization._graph.annotation import annotate_output, annotation
from qk.quantization._graph.sharing import kept_inputs
from qk.quantization.config._resolve import ModuleConfigs
from qk.quantization.patterns import AnnotationPatternRegistry, BaseAnnotationPattern


def annotate(captured: CapturedModel, configs: ModuleConfigs) -> None:
    """The longest match comes first; of two as long, that of the pattern registered last."""
    for node in captured.graph.nodes:
        if name_of(node) == "batch_norm":
            node.meta["why_unfoldable"] = _why_unfoldable(node, captured.modes)
    model = captured.graph_module()
    matches = [
        (match, patterns.get_annotator_func())
        for key, patterns in reversed(AnnotationPatternRegistry.REGISTRY.items())
        for match in _matches_of(key, patterns, model)
    ]
    keeping_range = frozenset(filter(kept_inputs, captured.graph.nodes))
    for match, annotator in sorted(matches, key=lambda found: -len(found[0])):
        # A match has the config of its first op, but takes in no module that was set to None by name or type.
        first, *rest = (node.meta["module"] for node in match)
        config, last = configs[first], match[-1]
        if config is None or any(configs[module] is None and configs.has_own(module) for module in rest):
            continue
        was_free = not annotation(last).match
        annotator(match, config, keeping_range)
        # A config given to the activation or batch norm that ends a match is about the match's output.
        own = configs[last.meta["module"]]
        if was_free and annotation(last).match and own is not config and configs.has_own(last.meta["module"]):
            annotation(last).output = None
            annotate_output(last, own)


def _matches_of(
    key: str, patterns: type[BaseAnnotationPattern], model: fx.GraphModule
) -> Iterator[list[fx.Node]]:
    for pattern in patterns.generate_patterns():
        for match in patterns.match_single_pattern(model, pattern):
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
