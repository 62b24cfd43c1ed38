"""Annotating by hand in `node.meta`, as annotators that were written for coreai-opt do."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from qk._capture.aten import LAYERS, arguments_of, is_float, name_of
from qk.quantization._graph.annotation import Request, annotation, state_name
from qk.quantization._op_schemas import OTHER
from qk.quantization._placement import OUTPUT, Operand, Source, spec_for
from qk.quantization.config import ModuleQuantizerConfig
from qk.quantization.spec import QuantizationSpec

Q_ANNOTATION_KEY = "quantization_annotation"


@dataclass
class QuantizationAnnotation:
    """What an annotator may put in `node.meta[Q_ANNOTATION_KEY]`. `_annotated` claims the node."""

    input_qspec_map: Mapping[fx.Node, QuantizationSpec | None] = field(default_factory=dict)
    output_qspec: QuantizationSpec | None = None
    _annotated: bool = False


def get_input_qspec_map(
    nodes: Iterable[fx.Node], config: ModuleQuantizerConfig
) -> dict[fx.Node, QuantizationSpec | None]:
    """The spec for each of an op's inputs: by its name if it is a parameter, and else by its index."""

    def spec(index: int, node: fx.Node) -> QuantizationSpec | None:
        source = Source.PARAMETER if (name := state_name(node)) else Source.ACTIVATION
        return spec_for(config, OTHER, Operand(index, source, name)) if is_float(node) else None

    return {node: spec(index, node) for index, node in enumerate(nodes)}


def get_output_qspec(
    node: fx.Node, config: ModuleQuantizerConfig, shared: Collection[fx.Node] = ()
) -> QuantizationSpec | None:
    """The spec for an op's output. Those in `shared` keep their input's quantizer, and so have none."""
    return spec_for(config, OTHER, OUTPUT) if is_float(node) and node not in shared else None


def get_call_function_node_from_partition(part: fx.Node) -> fx.Node:
    """Each part of a match is one node already."""
    return part


def adopt(match: list[fx.Node], config: ModuleQuantizerConfig) -> None:
    """Turns what an annotator left on these nodes into requests."""
    for node in match:
        if (given := node.meta.pop(Q_ANNOTATION_KEY, None)) is None:
            continue
        own, weight = annotation(node), arguments_of(node)["weight"] if name_of(node) in LAYERS else None
        for index, (value, spec) in enumerate(given.input_qspec_map.items()):
            if value not in node.all_input_nodes:
                raise ValueError(f"the input_qspec_map of {node} has {value}, which is not one of its inputs")
            if _checked(spec) and value is weight:
                own.weight = Request(spec, config, node, "weight", is_weight=True)
            elif spec is not None:
                name = state_name(value)
                own.inputs[value] = Request(spec, config, node, name or f"input_{index}", bool(name))
        if _checked(given.output_qspec):
            own.output = Request(given.output_qspec, config, node, "output")
        if given._annotated:
            own.match = match


def _checked(spec: Any) -> bool:
    if not isinstance(spec, QuantizationSpec | None):
        raise ValueError(f"an annotation holds qk's QuantizationSpec or None, not {spec!r}")
    return spec is not None
