"""Autocast blocks in the user's forward, whose ops a prepared graph hides inside calls of `within`."""

from __future__ import annotations

from collections.abc import Iterable

from torch import fx

from qk.quantization._graph.module import ANCHOR
from qk.quantization._graph.runtime import within

BLOCKS = "autocast"  # the key, in a node's meta, of the blocks that it was in


def unwrap(graph: fx.Graph) -> fx.Graph:
    """Makes them ordinary nodes, which can be lowered."""
    for node in graph.find_nodes(op="call_function", target=within):
        blocks, _, op, args, kwargs = node.args
        assert isinstance(args, tuple) and isinstance(kwargs, dict)
        with graph.inserting_before(node):
            if isinstance(op, fx.Node):
                call = graph.call_module(str(op.target), args, kwargs)
            else:
                call = graph.call_function(op, args, kwargs)
        call.meta = node.meta | {BLOCKS: blocks}
        node.replace_all_uses_with(call)
        graph.erase_node(node)
    return graph


def rewrap(graph: fx.Graph, float_ops: Iterable[fx.Node]) -> None:
    """Puts what still runs in float back in its blocks."""
    for node in float_ops:
        if blocks := node.meta.get(BLOCKS):
            with graph.inserting_before(node):
                op = graph.get_attr(str(node.target)) if node.op == "call_module" else node.target
                device = graph.get_attr(f"{ANCHOR}.device")
                call = graph.call_function(within, (blocks, device, op, node.args, node.kwargs))  # type: ignore[arg-type]
            node.replace_all_uses_with(call)
            graph.erase_node(node)
