"""What patterns ask for. Annotations are wishes: `grids` then settles on one quantizer for each edge."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx

from qk.quantization._graph.ops import WEIGHTED, arguments_of, is_float, name_of, operands_of
from qk.quantization.config import ModuleQuantizerConfig
from qk.quantization.config._resolve import input_spec, output_spec, state_spec
from qk.quantization.spec import QuantizationSpec

_BIAS = 2  # its place among a layer's arguments


class Wish(NamedTuple):
    spec: QuantizationSpec
    config: ModuleQuantizerConfig
    node: fx.Node  # whose tensor it is about
    role: str  # "input", "output", or the name of a parameter
    is_weight: bool = False


@dataclass
class Annotation:
    match: list[fx.Node] = field(default_factory=list)  # the one that has claimed the node
    inputs: dict[fx.Node, Wish] = field(default_factory=dict)
    weight: Wish | None = None  # of a convolution or linear layer
    output: Wish | None = None


def annotation(node: fx.Node) -> Annotation:
    found: Annotation = node.meta.setdefault("annotation", Annotation())
    return found


def is_any_annotated(nodes: Iterable[fx.Node]) -> bool:
    """Whether a match that came earlier, being longer, has claimed any of these nodes."""
    return any(annotation(node).match for node in nodes)


def mark_nodes_as_annotated(nodes: Iterable[fx.Node]) -> None:
    """Claims these nodes, so that shorter matches leave them alone."""
    match = list(nodes)
    for node in match:
        annotation(node).match = annotation(node).match or match


def annotate_inputs(node: fx.Node, config: ModuleQuantizerConfig | None) -> None:
    """Has the node's floating-point inputs, and its weight if it has one, quantized as `config` says."""
    annotate_inputs_except(node, config, ())


def annotate_output(node: fx.Node, config: ModuleQuantizerConfig | None) -> None:
    """Has the node's output quantized as `config` says, if it is a floating-point tensor."""
    spec = output_spec(config)
    if config is not None and spec is not None and is_float(node) and annotation(node).output is None:
        annotation(node).output = Wish(spec, config, node, "output")


def annotate_inputs_except(
    node: fx.Node, config: ModuleQuantizerConfig | None, inner: Collection[fx.Node]
) -> None:
    if config is None:
        return
    operands = _numbered_operands(node)
    wishes = annotation(node)
    is_layer = name_of(node) in WEIGHTED
    if is_layer and operands[1].meta["constant"]:
        # However a layer's weight is called or computed, the spec for "weight" is meant for it.
        name = state_name(operands.pop(1))
        spec = state_spec(config, name if name in config.op_state_spec else "weight")
        if spec is not None and wishes.weight is None:
            wishes.weight = Wish(spec, config, node, "weight", is_weight=True)
    for index, operand in operands.items():
        if not is_float(operand) or operand in inner:
            continue
        if name := state_name(operand):
            # The spec for "weight" also meets a norm's gain, which may lack the axis that it names.
            if (spec := state_spec(config, name)) and _fits(spec, len(operand.meta["shape"])):
                wishes.inputs.setdefault(operand, Wish(spec, config, node, name, is_weight=True))
        elif not (is_layer and index == _BIAS) and (spec := input_spec(config, index)):
            role = "input" if is_layer and index == 0 else f"input_{index}"
            wishes.inputs.setdefault(operand, Wish(spec, config, node, role))


def _fits(spec: QuantizationSpec, rank: int) -> bool:
    return not spec.granularity._placed(0, 0)._misfit(rank)


def _numbered_operands(node: fx.Node) -> dict[int, fx.Node]:
    if name_of(node) == "batch_norm":
        return {0: operands_of(node)[0]}
    values = list(arguments_of(node).values()) if name_of(node) else list(node.args)
    if values and isinstance(values[0], list):  # as in cat
        values = values[0]
    return {index: value for index, value in enumerate(values) if isinstance(value, fx.Node)}


def state_name(node: fx.Node) -> str:
    """The name of a parameter or buffer within its module, or "" for anything else."""
    is_state = node.op == "get_attr" and not str(node.target).startswith("_qk_")
    return str(node.target).rpartition(".")[2] if is_state else ""
