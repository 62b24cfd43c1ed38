"""Puts a plan's quantizers and layers into a copy of a captured graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from qk.quantization._graph import ops, runtime
from qk.quantization._graph.grids import Grid, Tap
from qk.quantization._graph.modes import Modes, Switch
from qk.quantization._graph.module import ANCHOR
from qk.quantization._graph.plan import Plan, PlannedLayer
from qk.quantization._placement import joined


def running_graph(plan: Plan, modes: Modes, capture: int) -> fx.Graph:
    """What the prepared model runs in the mode of one capture."""
    rewriter = _Rewriter(plan, modes, capture)
    for node, switches in modes.switches.items():
        rewriter.switch_by_mode(node, switches)
    for grid in plan.paths:
        rewriter.share_observer(grid)
    return rewriter.finish(keep=lambda context: True)


def inference_graph(plan: Plan, modes: Modes) -> fx.Graph:
    """What is deployed: eval mode, without the ops and blocks that do nothing there."""
    rewriter = _Rewriter(plan, modes, 0)
    for node in list(rewriter.graph.nodes):
        if ops.name_of(node) in ops.DROPOUTS and not ops.arguments_of(node)["train"]:
            _replace(node, ops.operands_of(node)[0])
    return rewriter.finish(keep=lambda context: context[0] == "autocast" and context[3])


class _Rewriter:
    """Nodes of the eval graph, in which the plan was made, are called `planned` here."""

    def __init__(self, plan: Plan, modes: Modes, capture: int) -> None:
        self.graph, self._plan = fx.Graph(), plan
        copies: dict[fx.Node, fx.Node] = {}
        for node in modes.captures[capture].graph.nodes:
            copies[node] = self.graph.node_copy(node, copies.__getitem__)
        self._twins = {planned: copies[twin] for planned, twin in modes.twins[capture].items()}
        self._observing: dict[Grid, list[fx.Node]] = defaultdict(list)

        taps = [(grid, tap) for grid in plan.paths for tap in grid.taps]
        # Those for single readers come first, and so end up after any that is for all.
        for grid, tap in sorted(taps, key=lambda pair: self._is_for_all(pair[1])):
            if self._is_for_all(tap):
                self._quantize_for_all(grid, tap)
            else:
                self._quantize_for_readers(grid, tap)

    def _is_for_all(self, tap: Tap) -> bool:
        return tap.readers is None and tap.value in self._twins

    def _quantize_for_all(self, grid: Grid, tap: Tap) -> None:
        value = self._twins[tap.value]
        if ops.name_of(value) == "relu" and not ops.is_in_place(value):
            with self.graph.inserting_before(value):
                call = self._call_quantizer(grid, tap, ops.operands_of(value)[0], relu=True)
            call.meta.update(module=value.meta["module"], contexts=value.meta["contexts"])
            _replace(value, call)
            return
        readers = ops.readers_of(value)
        last_input = self.graph.find_nodes(op="placeholder")[-1]
        with self.graph.inserting_after(max(value, last_input)):
            call = self._call_quantizer(grid, tap, value)
        for reader in readers:
            reader.replace_input_with(value, call)

    def _quantize_for_readers(self, grid: Grid, tap: Tap) -> None:
        """In another mode they may read another value, or the value may come from other ops."""
        readers: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        for planned in tap.readers or ops.readers_of(tap.value):
            if (reader := self._twins.get(planned)) is not None:
                position = ops.operands_of(planned).index(tap.value)
                readers[ops.operands_of(reader)[position]].append(reader)
        for value, group in readers.items():
            with self.graph.inserting_before(min(group)):
                call = self._call_quantizer(grid, tap, value)
            for reader in group:
                reader.replace_input_with(value, call)

    def _call_quantizer(self, grid: Grid, tap: Tap, value: fx.Node, relu: bool = False) -> fx.Node:
        path = self._plan.paths[grid]
        call = self.graph.call_module(path, (value,), {"relu": True} if relu else {})
        if tap.observes:
            self._observing[grid].append(call)
        else:
            call.update_kwarg("observe", False)
        call.meta.update(_description(value))
        return call

    def share_observer(self, grid: Grid) -> None:
        """Observed one by one, the tensors would be averaged as if they were batches, and the widest clipped.

        So all are rounded to the grid as it was, and it then observes them together, once.
        """
        if len(observing := self._observing[grid]) < 2:
            return
        parts = []
        for call in observing:
            call.update_kwarg("observe", False)
            with self.graph.inserting_before(call):
                arguments = self.graph.get_attr(str(call.target)), call.args[0], "relu" in call.kwargs
                parts.append(self.graph.call_function(runtime.evidence, arguments))
        with self.graph.inserting_before(self.graph.output_node()):
            self.graph.call_module(self._plan.paths[grid], (self.graph.call_function(torch.cat, (parts,)),))

    def switch_by_mode(self, planned: fx.Node, switches: dict[str, Switch]) -> None:
        if (node := self._twins.get(planned)) is None:
            return
        arguments = ops.arguments_of(node)
        with self.graph.inserting_before(node):
            for name, (module, *values) in switches.items():
                training = self.graph.get_attr(joined(module, "training"))
                arguments[name] = self.graph.call_function(runtime.by_mode, (training, *values))
        schema = node.target._schema  # type: ignore[union-attr]
        given = {*list(arguments)[: len(node.args)], *node.kwargs, *switches}
        positional = [argument.name for argument in schema.arguments if not argument.kwarg_only]
        while positional[-1] not in given:
            positional.pop()
        node.args = tuple(arguments[name] for name in positional)
        node.kwargs = {name: arguments[name] for name in sorted(given) if name not in positional}

    def finish(self, keep: Callable[[Any], bool]) -> fx.Graph:
        """`keep` says which no_grad and autocast blocks to restore."""
        for planned, layer in self._plan.layers.items():
            if planned in self._twins:
                self._call_layer(self._twins[planned], layer)
        for norm in [node for node in self.graph.nodes if "norm" in node.meta]:
            with self.graph.inserting_before(norm):
                call = self.graph.call_module(norm.meta["norm"], norm.args[:1])
            call.meta.update(norm.meta)
            _replace(norm, call)
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for node in self.graph.nodes:
            if node.op != "get_attr" or node.users:
                contexts = list(filter(keep, node.meta.get("contexts", ())))
                copies[node] = _copy_within(graph, node, copies, contexts)
        return graph

    def _call_layer(self, node: fx.Node, layer: PlannedLayer) -> None:
        last = node if layer.norm is None else self._twins[layer.norm]
        x, weight, bias = (ops.arguments_of(node)[name] for name in ("input", "weight", "bias"))
        # It goes where the batch norm was, since that one's operands may be computed after the layer.
        with self.graph.inserting_before(last):
            norm = None if last is node else self._norm_object(last)
            quantizer = self.graph.get_attr(layer.weight_quantizer)
            of_input = layer.input_quantizer and self.graph.get_attr(layer.input_quantizer)
            call = self.graph.call_module(layer.path, (x, weight, bias, quantizer, norm, of_input))
        call.meta.update(_description(last), module=node.meta["module"], contexts=node.meta["contexts"])
        _replace(last, call)
        if last is not node:
            _replace(node, call)

    def _norm_object(self, norm: fx.Node) -> fx.Node:
        if "norm" in norm.meta:
            return self.graph.get_attr(norm.meta["norm"])
        return self.graph.call_function(runtime.FunctionalNorm, norm.args[1:8])


def _replace(node: fx.Node, by: fx.Node) -> None:
    node.replace_all_uses_with(by)
    node.graph.erase_node(node)


def _description(value: fx.Node) -> dict[str, Any]:
    return {key: value.meta[key] for key in ("module", "shape", "dtype", "mutated") if key in value.meta}


def _copy_within(
    graph: fx.Graph, node: fx.Node, copies: dict[fx.Node, fx.Node], contexts: list[Any]
) -> fx.Node:
    if not contexts or node.op == "get_attr":
        return graph.node_copy(node, copies.__getitem__)
    op: Any = graph.get_attr(str(node.target)) if node.op == "call_module" else node.target
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
    call = graph.call_function(
        runtime.within, (contexts, graph.get_attr(f"{ANCHOR}.device"), op, args, kwargs)
    )
    call.meta.update(_description(node))
    return call
