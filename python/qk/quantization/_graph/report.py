"""Which layers stayed float, and why."""

from __future__ import annotations

from torch import fx

from qk.quantization._graph import ops
from qk.quantization._graph.annotation import annotation, state_name
from qk.quantization._graph.matching import Configs
from qk.quantization._graph.modes import Modes
from qk.quantization._graph.plan import Plan
from qk.quantization.config._resolve import state_spec

_ARITHMETIC = {"add", "mul", "sub", "div"}
_PRODUCTS = ops.MATRIX_PRODUCTS | {"einsum", "scaled_dot_product_attention"}


def left_float(plan: Plan, modes: Modes, configs: Configs) -> dict[str, str]:
    """Of the ops that hold weights or do arithmetic on activations."""
    folded = {layer.norm for layer in plan.layers.values()}
    reasons = {}
    for node in modes.captures[0].graph.nodes:
        if ops.name_of(node) and not node.meta["constant"] and node not in folded and node not in plan.layers:
            reasons.update(_reasons(node, plan, configs))
    for capture, twins in zip(modes.captures, modes.twins, strict=True):
        deployed = set(twins.values())
        for node in capture.graph.nodes:
            if ops.name_of(node) in ops.WEIGHTED and node not in deployed:
                reasons[plan.label(node)] = "it does not run in eval mode"
    return reasons | plan.float_biases


def unmatched_products(graph: fx.Graph, configs: Configs) -> list[str]:
    """Matrices with a spec that a layer in all but name multiplies by, as Hugging Face's Conv1D does."""
    weights = [
        str(x.target)
        for node in graph.nodes
        if ops.name_of(node) in ops.MATRIX_PRODUCTS and not (node.meta["constant"] or annotation(node).match)
        for x in node.all_input_nodes
        if state_name(x) and len(x.meta["shape"]) > 1
        if state_spec(configs[node.meta["module"]], state_name(x))
    ]
    return list(dict.fromkeys(weights))


def _reasons(node: fx.Node, plan: Plan, configs: Configs) -> dict[str, str]:
    name, wishes = ops.name_of(node), annotation(node)
    operands = list(filter(ops.is_float, node.all_input_nodes))
    state = [operand for operand in operands if state_name(operand)]
    computes = name in ops.WEIGHTED | _ARITHMETIC | _PRODUCTS | {"batch_norm"} or (
        state and not ops.kept_inputs(node)
    )
    if not (computes and operands):
        return {}
    if name == "batch_norm" and node.meta["why_unfoldable"]:
        reason = f"it is not folded: {node.meta['why_unfoldable']}"
    elif configs[node.meta["module"]] is None:
        reason = "its config is None"
    elif name == "batch_norm":
        reason = "it is not folded: the weight before it is float"
    elif ops.is_in_place(node):
        reason = "it writes to a view, an input or a buffer"
    elif not wishes.match:
        reason = f"no pattern has {name} in it"
    elif name in ops.WEIGHTED:
        computed = not ops.arguments_of(node)["weight"].meta["constant"]
        reason = "its weight depends on the input" if computed else "op_state_spec has no spec for its weight"
    else:
        return {
            str(x.target): "op_state_spec has no spec that fits it" for x in state if x not in wishes.inputs
        }
    return {plan.label(node): reason}
