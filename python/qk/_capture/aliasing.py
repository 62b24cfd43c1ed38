"""In-place ops. An op that is added to a graph returns a new tensor, so it must not come between a write
and its readers.
"""

from __future__ import annotations

import operator

import torch
from torch import fx

from qk._capture.aten import (
    ACTIVATIONS,
    DROPOUTS,
    REARRANGING,
    arguments_of,
    is_in_place,
    name_of,
    readers_of,
)
from qk._torch import OpOverload, schema_of


def written_by(node: fx.Node) -> list[fx.Node]:
    if not is_in_place(node):
        return []
    values = arguments_of(node)
    written: list[fx.Node] = []
    for argument in schema_of(node.target).arguments:
        if argument.alias_info is not None and argument.alias_info.is_write:
            fx.node.map_arg(values[argument.name], written.append)
    return written


def aliased_by(node: fx.Node) -> fx.Node | None:
    """The node whose memory this one's result may share."""
    if node.target is operator.getitem:
        (source,) = node.all_input_nodes[:1]
        return source if aliased_by(source) is not None else None
    if written := written_by(node):
        return written[0]
    if not isinstance(node.target, OpOverload):
        return None
    declared = any(result.alias_info is not None for result in schema_of(node.target).returns)
    may_return_its_input = name_of(node) in DROPOUTS | {"type_as"}
    return node.all_input_nodes[0] if declared or may_return_its_input else None


def remove_in_place_ops(graph: fx.Graph) -> None:
    """Replaces each that nothing can tell from its plain form, and sets meta["mutated"] around the others."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    aliases: dict[fx.Node, list[fx.Node]] = {}  # the nodes so far that share memory, its owner first
    mutated: list[list[fx.Node]] = []
    for node in graph.nodes:
        for written in written_by(node):
            family = aliases[written]
            last_read = max(position[reader] for alias in family for reader in readers_of(alias))
            plain = _out_of_place(node)
            if plain is not None and family[0].op == "call_function" and last_read == position[node]:
                node.target = plain
            else:
                mutated.append(family)
        source = aliased_by(node)
        aliases[node] = [] if source is None else aliases[source]
        aliases[node].append(node)
        node.meta["mutated"] = False
    for family in mutated:
        for alias in family:
            alias.meta["mutated"] = True


def _out_of_place(node: fx.Node) -> OpOverload | None:
    op = node.target
    assert isinstance(op, OpOverload)
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or not name.endswith("_"):
        return None
    plain: OpOverload | None = getattr(
        getattr(torch.ops.aten, name[:-1], None), schema_of(op).overload_name or "default", None
    )
    if plain is None or not (
        torch.Tag.pointwise in plain.tags or name_of(node) in {*ACTIVATIONS, *REARRANGING}
    ):
        return None
    # In place, the result has the first operand's dtype, and not the promoted one.
    dtype = node.meta["dtype"]
    operands = [x.meta["dtype"] for x in node.all_input_nodes if "dtype" in x.meta]
    return plain if all(torch.promote_types(dtype, operand) == dtype for operand in operands) else None
