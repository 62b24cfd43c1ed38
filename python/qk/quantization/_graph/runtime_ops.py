"""Placement for a config's `runtime`: a quantizer on each tensor that an integer runtime holds.

Such a runtime fuses only a clamp into the op before it. Any other activation is an op of its own, or several.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import fx

from qk._capture import aten
from qk.quantization._graph.annotation import (
    Request,
    annotate_inputs,
    annotate_output,
    annotation,
    is_any_annotated,
    mark_nodes_as_annotated,
    state_name,
)
from qk.quantization._graph.sharing import kept_inputs
from qk.quantization._op_schemas import OTHER
from qk.quantization._placement import Operand, spec_for
from qk.quantization.config import ModuleQuantizerConfig, QuantizerConfig
from qk.quantization.patterns import can_match

_ATEN = torch.ops.aten
_CLAMPS = ("relu", "relu6", "hardtanh", "clamp")
_FUSING = aten.LAYERS | {"add", "sub", "mul"}
_ALONE = (*_CLAMPS, "sigmoid", "tanh", "hardsigmoid", "hardswish", "leaky_relu", "softmax")


def decompose(config: QuantizerConfig, graph: fx.Graph) -> None:
    """Writes ops that the runtime lacks in terms of those that it has. Only 8-bit LiteRT has a hardswish."""
    own = spec_for(config.global_config, OTHER, Operand(0))
    gates = {"silu": _ATEN.sigmoid.default}
    if config.runtime != "litert" or (own is not None and own.n_bits > 8):
        gates["hardswish"] = _ATEN.hardsigmoid.default
    for node in list(graph.nodes) if config.runtime else ():
        if not (name := aten.name_of(node)) or not can_match(node) or node.kwargs:
            continue
        x, *others = node.args
        if name in ("add", "sub", "mul"):
            _broadcast_in_place_of_expand(node)
        elif name == "clamp_min" and not isinstance(others[0], fx.Node):
            node.target = _ATEN.clamp.default
        if name in gates:
            factor = _before(node, gates[name], x, like=node)
        elif name == "div" and isinstance(others[0], fx.Node) and others[0].meta["constant"]:
            factor = _before(node, _ATEN.reciprocal.default, others[0], like=others[0])
        elif name == "div" and isinstance(others[0], int | float) and others[0]:
            factor = 1 / others[0]
        elif name == "neg":
            factor = -1
        elif name == "pow" and others[0] == 2:
            factor = x
        else:
            continue
        node.target, node.args = _ATEN.mul.Tensor, (x, factor)


def _broadcast_in_place_of_expand(node: fx.Node) -> None:
    """As in `x * gate.expand_as(x)`, where the other operand already has the result's shape."""
    operands = node.all_input_nodes
    for expanded, other in (operands, operands[::-1]) if len(operands) == 2 else ():
        if (
            aten.name_of(expanded) == "expand_as"
            and expanded.args[1] is other
            and not expanded.meta["mutated"]
        ):
            node.replace_input_with(expanded, expanded.all_input_nodes[0])
            if not expanded.users:
                node.graph.erase_node(expanded)


def _before(node: fx.Node, op: Any, x: Any, like: fx.Node) -> Any:
    with node.graph.inserting_before(node):
        new = node.graph.call_function(op, (x,))
    described = {key: like.meta[key] for key in ("shape", "constant") if key in like.meta}
    new.meta.update(node.meta, **described, mutated=False)
    return new


def matches_at(node: fx.Node) -> Iterator[list[fx.Node]]:
    name = aten.name_of(node)
    if not (can_match(node) and (name in _FUSING or name in _ALONE or kept_inputs(node))):
        return
    yield (chain := [node])
    followers = [("batch_norm",)] * (name in aten.LAYERS) + [_CLAMPS] * (name in _FUSING)
    for ops in followers:
        readers = aten.readers_of(chain[-1])
        if len(readers) == 1 and aten.name_of(last := readers[0]) in ops and can_match(last):
            if last.meta.get("why_unfoldable") or (ops is _CLAMPS and len(last.all_input_nodes) > 1):
                return
            yield (chain := [*chain, last])


def annotate_match(match: list[fx.Node], config: ModuleQuantizerConfig, shared: Collection[fx.Node]) -> None:
    if is_any_annotated(match):
        return
    node = match[0]
    if aten.name_of(node) in aten.LAYERS:
        annotate_inputs(node, config)
    elif node not in shared or _origin_is_input(node):
        # A parameter is one more operand here, with one scale like the others.
        for index, value in enumerate(aten.operands_of(node)):
            if aten.is_float(value) and (spec := spec_for(config, OTHER, Operand(index))):
                role = state_name(value)
                request = Request(spec, config, node, role or f"input_{index}", is_weight=bool(role))
                annotation(node).inputs.setdefault(value, request)
    if node not in shared or _is_mean(node):
        annotate_output(match[-1], config)
    mark_nodes_as_annotated(match)


def _origin_is_input(node: fx.Node) -> bool:
    """An op that only moves values asks for nothing, unless nothing comes before it that could."""
    return any(x.op == "placeholder" or x.meta["constant"] for x in kept_inputs(node))


def _is_mean(node: fx.Node) -> bool:
    """Unlike a pooling, a mean may rescale, and its results span less than its input."""
    name = aten.name_of(node)
    return name == "mean" or (
        name.startswith("adaptive_avg") and set(aten.arguments_of(node)["output_size"]) == {1}
    )
