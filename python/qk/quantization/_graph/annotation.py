"""What patterns ask for. Annotations are requests: `sharing` then settles on one quantizer for each edge."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx

from qk._capture.aten import LAYERS, arguments_of, is_float, name_of, operands_of
from qk.quantization._op_schemas import OP_SCHEMAS, OTHER, Axes, OpSchema
from qk.quantization._placement import OUTPUT, Operand, Source, spec_for
from qk.quantization.config import ModuleQuantizerConfig
from qk.quantization.spec import QuantizationSpec


class Request(NamedTuple):
    spec: QuantizationSpec
    config: ModuleQuantizerConfig
    node: fx.Node  # whose tensor it is about
    role: str  # "input", "output", or the name of a parameter
    is_weight: bool = False
    axes: Axes | None = None  # of a parameter that an op's schema has for a weight
    name: str = ""  # for the quantizer, in place of the op's and the role


@dataclass
class Annotation:
    match: list[fx.Node] = field(default_factory=list)  # the one that has claimed the node
    inputs: dict[fx.Node, Request] = field(default_factory=dict)
    weight: Request | None = None  # of a convolution or linear layer
    output: Request | None = None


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
    spec = spec_for(config, OTHER, OUTPUT)
    if config is not None and spec is not None and is_float(node) and annotation(node).output is None:
        annotation(node).output = Request(spec, config, node, "output")


def annotate_inputs_except(
    node: fx.Node, config: ModuleQuantizerConfig | None, inner: Collection[fx.Node]
) -> None:
    """Only a layer has a weight here. Any other parameter goes by its own name."""
    requests, is_layer = annotation(node), name_of(node) in LAYERS
    op = OP_SCHEMAS[name_of(node)] if is_layer else OTHER
    for index, value in _numbered_operands(node).items():
        name, computed = state_name(value), value.meta["constant"] or index == op.bias
        source = Source.PARAMETER if name else Source.COMPUTED if computed else Source.ACTIVATION
        operand = Operand(index, source, name)
        if config is None or (spec := spec_for(config, op, operand)) is None or not is_float(value):
            continue
        if operand.is_weight_of(op):
            requests.weight = requests.weight or Request(spec, config, node, "weight", is_weight=True)
        # The spec for "weight" also meets a norm's gain, which may lack the axis that it names.
        elif value not in inner and (not name or spec.granularity._fits(len(value.meta["shape"]))):
            role = name or ("input" if is_layer and index == 0 else f"input_{index}")
            requests.inputs.setdefault(value, Request(spec, config, node, role, is_weight=bool(name)))


def annotate_by_schema(node: fx.Node, config: ModuleQuantizerConfig) -> None:
    """The inputs of a product or a look-up, whose weights are those that eager mode would find."""
    op = OP_SCHEMAS[name_of(node)]
    for index, value in schema_operands(node).items():
        reader, (state, axes) = node, as_weight(op, index, value)
        if axes is not None:
            operand, role = Operand(index, Source.PARAMETER, state_name(state)), state_name(state)
            reader, value = node if state is value else value, state
        else:
            source = Source.COMPUTED if value.meta["constant"] else Source.ACTIVATION
            operand, role = Operand(index, source), f"input_{index}"
        if (spec := spec_for(config, op, operand)) is None or index == op.divisor:
            continue
        if axes is None or spec.granularity._fits(len(value.meta["shape"])):
            request = Request(spec, config, reader, role, axes is not None or operand.is_weight_of(op), axes)
            annotation(reader).inputs.setdefault(value, request)


def schema_operands(node: fx.Node) -> dict[int, fx.Node]:
    """Its float operands, by their indices in its schema. ATen has an embedding's table first."""
    op = OP_SCHEMAS[name_of(node)]
    values = [None, node.args[0]] if op.kind == "embedding" else op.read(node.args, dict(node.kwargs))
    return {
        index: value for index, value in enumerate(values) if isinstance(value, fx.Node) and is_float(value)
    }


def as_weight(op: OpSchema, index: int, value: fx.Node) -> tuple[fx.Node, Axes | None]:
    """The parameter that an operand is, or is the transpose of, and its axes there. Else it has no axes."""
    rank = len(value.meta["shape"])
    transposed = rank == 2 and name_of(value) in ("t", "numpy_T", "mT", "transpose")
    state = value.all_input_nodes[0] if transposed else value
    return (state, op.weight_axes(index, rank, transposed)) if state_name(state) else (value, None)


def _numbered_operands(node: fx.Node) -> dict[int, fx.Node]:
    if name_of(node) == "batch_norm":
        return {0: operands_of(node)[0]}
    values = list(arguments_of(node).values()) if name_of(node) else list(node.args)
    if name_of(node) == "einsum":
        values = values[1:]
    if values and isinstance(values[0], list):  # as in cat
        values = values[0]
    return {index: value for index, value in enumerate(values) if isinstance(value, fx.Node)}


def state_name(node: fx.Node) -> str:
    """The name of a parameter or buffer within its module, or "" for anything else."""
    is_state = node.op == "get_attr" and not str(node.target).startswith("_qk_")
    return str(node.target).rpartition(".")[2] if is_state else ""
