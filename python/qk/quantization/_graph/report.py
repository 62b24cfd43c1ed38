"""Which layers stayed float, and why."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from torch import fx

from qk._capture import aten
from qk._capture.modes import Modes
from qk._text import first_few
from qk.quantization._graph.annotation import annotation, state_name
from qk.quantization._graph.rewrite import PlannedLayer
from qk.quantization._graph.sharing import kept_inputs
from qk.quantization._op_schemas import FLOAT_PRODUCTS, OP_SCHEMAS, OTHER
from qk.quantization._placement import Operand, Placement, Source, spec_for
from qk.quantization.config import ModuleQuantizerConfig


def explain_float(
    placement: Placement, modes: Modes, layers: dict[fx.Node, PlannedLayer], label: Callable[[fx.Node], str]
) -> None:
    """Gives a reason for each op that holds weights or does arithmetic on activations, and stayed float."""
    quantized, reasons = {*layers, *(layer.norm for layer in layers.values())}, {}
    products: list[str] = []
    for node in modes.captures[0].graph.nodes:
        if aten.name_of(node) and not node.meta["constant"] and node not in quantized:
            config = node.meta["config"]
            reasons.update(_reasons(node, config, label))
            products += _unmatched_weights(node, config)
    for capture, twins in zip(modes.captures, modes.twins, strict=True):
        deployed = set(twins.values())
        for node in capture.graph.nodes:
            if aten.name_of(node) in aten.LAYERS and node not in deployed:
                reasons[label(node)] = "it does not run in eval mode"
    placement.left_float = reasons | placement.left_float
    if products:
        placement.warnings.append(
            "these weights stay float, since no pattern has their matrix product: "
            f"{first_few(list(dict.fromkeys(products)))}. Give the config extra_ops=['matmul']"
        )


def _unmatched_weights(node: fx.Node, config: ModuleQuantizerConfig | None) -> Iterator[str]:
    """Matrices with a spec that a layer in all but name multiplies by, as Hugging Face's Conv1D does."""
    if OP_SCHEMAS.get(aten.name_of(node), OTHER).kind == "matmul" and not annotation(node).match:
        for x in filter(state_name, node.all_input_nodes):
            operand = Operand(0, Source.PARAMETER, state_name(x))
            if len(x.meta["shape"]) > 1 and spec_for(config, OTHER, operand):
                yield str(x.target)


def _reasons(
    node: fx.Node, config: ModuleQuantizerConfig | None, label: Callable[[fx.Node], str]
) -> dict[str, str]:
    name, requests = aten.name_of(node), annotation(node)
    operands = list(filter(aten.is_float, node.all_input_nodes))
    state = list(filter(state_name, operands))
    computes = name in (*OP_SCHEMAS, *FLOAT_PRODUCTS, "batch_norm") or (state and not kept_inputs(node))
    if not (computes and operands):
        return {}
    if name == "batch_norm" and node.meta["why_unfoldable"]:
        reason = f"it is not folded: {node.meta['why_unfoldable']}"
    elif config is None:
        reason = "its config is None"
    elif name == "batch_norm":
        reason = "it is not folded: the weight before it is float"
    elif aten.is_in_place(node):
        reason = "it writes to a view, an input or a buffer"
    elif not requests.match:
        reason = f"no pattern has {name} in it, nor does extra_ops"
    elif name in aten.LAYERS:
        computed = not aten.arguments_of(node)["weight"].meta["constant"]
        reason = "its weight depends on the input" if computed else "op_state_spec has no spec for its weight"
    else:
        return {
            str(x.target): "op_state_spec has no spec that fits it" for x in state if x not in requests.inputs
        }
    return {label(node): reason}
