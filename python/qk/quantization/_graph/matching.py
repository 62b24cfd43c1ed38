"""Finds the registered patterns in the eval graph, and has each match annotate it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from torch import fx, nn

from qk.quantization._graph.annotation import annotate_output, annotation
from qk.quantization._graph.modes import Modes
from qk.quantization._graph.ops import WEIGHTED, arguments_of, is_in_place, kept_inputs, name_of, readers_of
from qk.quantization._graph.patterns import AnnotationPatternRegistry, BaseAnnotationPattern
from qk.quantization.config import ModuleQuantizerConfig

Configs = Mapping[str, ModuleQuantizerConfig | None]


def annotate(modes: Modes, configs: Configs, tree: nn.Module) -> None:
    """The longest match comes first; of two as long, that of the pattern registered last."""
    graph = modes.captures[0].graph
    for node in graph.nodes:
        if name_of(node) == "batch_norm":
            node.meta["why_unfoldable"] = _why_unfoldable(node, modes)
    model = fx.GraphModule(tree, graph)
    matches = [
        (match, patterns.get_annotator_func())
        for key, patterns in reversed(AnnotationPatternRegistry.REGISTRY.items())
        for match in _matches_of(key, patterns, model)
    ]
    keeping_range = frozenset(node for node in graph.nodes if kept_inputs(node))
    for match, annotator in sorted(matches, key=lambda found: -len(found[0])):
        config = configs[match[0].meta["module"]]
        if config is None or not all(_may_follow(node, configs) for node in match[1:]):
            continue
        was_free = not annotation(match[-1]).match
        annotator(match, config, keeping_range)
        if was_free and annotation(match[-1]).match:
            _honour_own_config(match[-1], config, configs)


def _matches_of(
    key: str, patterns: type[BaseAnnotationPattern], model: fx.GraphModule
) -> Iterator[list[fx.Node]]:
    for pattern in patterns.generate_patterns():
        for match in patterns.match_single_pattern(model, pattern):
            if not (isinstance(match, list | tuple) and match and all(isinstance(n, fx.Node) for n in match)):
                raise ValueError(f"pattern {key!r}: a match must be a list of graph nodes, not {match!r}")
            yield list(match)


def _is_singled_out(node: fx.Node, configs: Configs) -> bool:
    """Whether a selector names the node's own module, and not just something around it."""
    module = node.meta["module"]
    return configs[module] is not configs[module.rpartition(".")[0]]


def _may_follow(node: fx.Node, configs: Configs) -> bool:
    """A match has the config of its first op, but takes in no module that was set to None by name or type."""
    return configs[node.meta["module"]] is not None or not _is_singled_out(node, configs)


def _honour_own_config(last: fx.Node, config: ModuleQuantizerConfig, configs: Configs) -> None:
    """A config given to the activation or batch norm that ends a match is about the match's output."""
    own = configs[last.meta["module"]]
    if own is not config and _is_singled_out(last, configs):
        annotation(last).output = None
        annotate_output(last, own)


def _why_unfoldable(norm: fx.Node, modes: Modes) -> str | None:
    arguments = arguments_of(norm)
    layer = arguments["input"]
    if name_of(layer) not in WEIGHTED:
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
