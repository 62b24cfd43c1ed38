"""Puts the planned quantizers and layers into one mode's graph.

They were planned on the eval graph, whose nodes `copy.twins` maps to this one's.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from qk._capture import GraphCopy, aten
from qk._training import State, Step, moves, observe
from qk._training.fold import FunctionalNorm
from qk.quantization._graph.sharing import InsertionPoint, PlannedQuantizer
from qk.quantization.spec import FakeQuantizeImplBase


class PlannedLayer(NamedTuple):
    """The strings are paths in the prepared model."""

    path: str
    weight_quantizer: str
    norm: fx.Node | None
    input_quantizer: str | None  # if it rounds its bias


def rewrite(
    quantizers: dict[PlannedQuantizer, str], layers: dict[fx.Node, PlannedLayer], copy: GraphCopy
) -> None:
    def is_for_all(point: InsertionPoint) -> bool:
        return point.readers is None and point.value in copy.twins

    observing = defaultdict(list)
    points = [(planned, path, point) for planned, path in quantizers.items() for point in planned.points]
    # Those for single readers come first, and so end up after any that is for all.
    for planned, path, point in sorted(points, key=lambda each: is_for_all(each[2])):
        clamps = _is_built_in(planned) and not copy.deployed  # an integer op absorbs one in its own way
        for call in (
            _quantize_for_all(copy, path, point, clamps)
            if is_for_all(point)
            else _quantize_for_readers(copy, path, point)
        ):
            if not point.observes:
                call.update_kwarg("observe", False)
            elif not planned.request.is_weight:
                observing[path].append(call)
    copy.settle_modes()
    for path, calls in observing.items():
        if len(calls) > 1 and not copy.deployed:
            _observe_together(copy.graph, path, calls)
    for node, layer in layers.items():
        if node in copy.twins:
            _call_layer(copy, copy.twins[node], layer)
    for node in () if copy.deployed else copy.graph.nodes:
        node.target = moves.BY_NAME.get(aten.name_of(node), node.target)
    if not copy.deployed:
        built_in = {path for planned, path in quantizers.items() if _is_built_in(planned)}
        _mark_owners(copy.graph, built_in, {layer.path for layer in layers.values()})


def _is_built_in(planned: PlannedQuantizer) -> bool:
    """A plug-in's forward need not take the built-in one's options."""
    return planned.request.spec.fake_quantize_cls is FakeQuantizeImplBase


def _mark_owners(graph: fx.Graph, quantizers: set[str], layers: set[str]) -> None:
    """Tells each quantizer what its neighbours spare it.

    A layer or a sum makes a new result, which its only reader may overwrite. A layer or a max-pool makes a
    new gradient, and the same goes for that. A sum saves nothing, so its operands need no codes.
    """

    def is_layer(node: fx.Node) -> bool:
        return node.op == "call_module" and node.target in layers

    def is_sum(node: fx.Node) -> bool:
        return node.target is torch.ops.aten.add.Tensor

    def modules_behind(source: Any) -> tuple[fx.Node, ...]:
        """Those whose hooks could keep its result."""
        if is_sum(source):
            return ()
        layer, norm = graph.get_attr(source.target), source.args[4]
        return (layer, norm) if norm is not None and norm.op == "get_attr" else (layer,)

    for call in graph.find_nodes(op="call_module"):
        if call.target not in quantizers:
            continue
        source, readers = call.args[0], [*call.users]
        if (is_layer(source) or is_sum(source)) and len(source.users) == 1:
            with graph.inserting_before(call):
                call.update_kwarg("_made_by", modules_behind(source))
        if readers and all(map(is_sum, readers)):
            call.update_kwarg("_to_sum", True)
        elif len(readers) == 1:
            (reader,) = readers
            if reader.target is moves.max_pool2d or (is_layer(reader) and reader.args[2] is not call):
                call.update_kwarg("_to_layer", True)


def _activation(node: fx.Node, clamps: bool) -> dict[str, Any]:
    """The arguments with which a quantizer does this node's work, if it can."""
    if clamps and (bounds := aten.hardtanh_bounds(node)):
        return {"clamp": bounds}
    return {"relu": True} if aten.name_of(node) == "relu" else {}


def _quantize_for_all(copy: GraphCopy, path: str, point: InsertionPoint, clamps: bool) -> Iterator[fx.Node]:
    graph, value = copy.graph, copy.twins[point.value]
    if not aten.is_in_place(value) and (activation := _activation(value, clamps and copy.is_fixed(value))):
        with graph.inserting_before(value):
            call = _call(graph, path, aten.operands_of(value)[0], **activation)
        call.meta.update(module=value.meta["module"], contexts=value.meta["contexts"])
        aten.replace(value, call)
    else:
        readers = aten.readers_of(value)
        with graph.inserting_after(max(value, graph.find_nodes(op="placeholder")[-1])):
            call = _call(graph, path, value)
        for reader in readers:
            reader.replace_input_with(value, call)
    yield call


def _quantize_for_readers(copy: GraphCopy, path: str, point: InsertionPoint) -> Iterator[fx.Node]:
    """In another mode they may read another value, or the value may come from other ops."""
    readers: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for planned in point.readers or aten.readers_of(point.value):
        if (reader := copy.twins.get(planned)) is not None:
            readers[aten.operands_of(reader)[aten.operands_of(planned).index(point.value)]].append(reader)
    for value, group in readers.items():
        with copy.graph.inserting_before(min(group)):
            call = _call(copy.graph, path, value)
        for reader in group:
            reader.replace_input_with(value, call)
        yield call


def _call(graph: fx.Graph, path: str, x: fx.Node, *args: Any, **kwargs: Any) -> fx.Node:
    call = graph.call_module(path, (x, *args), kwargs)
    call.meta.update(_description(x))
    return call


def _description(value: fx.Node) -> dict[str, Any]:
    return {key: value.meta[key] for key in ("module", "shape", "dtype", "mutated") if key in value.meta}


def _observe_together(graph: fx.Graph, path: str, calls: list[fx.Node]) -> None:
    """Observed one by one, the tensors would be averaged as if they were batches, and the widest clipped.

    So all are rounded to the grid as it was, and the quantizer then observes them together, once.
    """
    parts = []
    for call in calls:
        call.update_kwarg("observe", False)
        with graph.inserting_before(call):
            arguments = (
                graph.get_attr(path),
                call.args[0],
                "relu" in call.kwargs,
                call.kwargs.get("clamp", ()),
            )
            parts.append(graph.call_function(sample, arguments))
    with graph.inserting_before(graph.output_node()):
        graph.call_module(path, (graph.call_function(torch.cat, (parts,)),))


def sample(quantizer: FakeQuantizeImplBase, x: Tensor, relu: bool, clamp: tuple[float, ...]) -> Tensor:
    """As few values as tell the quantizer's observer all that `x` would."""
    step, x = Step(quantizer._step.format, relu=relu), x.detach()
    x = x.clamp(*clamp) if clamp else x
    if quantizer._reads_whole_tensor:
        return step.activate(x).flatten()
    state = State.unobserved((1,), x.device)._replace(enabled=quantizer.observer_enabled)
    observe(x, step, state)
    return torch.cat([state.min_val, state.max_val])


def _call_layer(copy: GraphCopy, node: fx.Node, layer: PlannedLayer) -> None:
    graph, last = copy.graph, node if layer.norm is None else copy.twins[layer.norm]
    x, weight, bias = (aten.arguments_of(node)[name] for name in ("input", "weight", "bias"))
    # It goes where the batch norm was, since that one's operands may be computed after the layer.
    with graph.inserting_before(last):
        norm = graph.get_attr(last.meta["norm"]) if "norm" in last.meta else None
        if norm is None and last is not node:
            norm = graph.call_function(FunctionalNorm, last.args[1:8])
        quantizer = graph.get_attr(layer.weight_quantizer)
        of_input = layer.input_quantizer and graph.get_attr(layer.input_quantizer)
        call = graph.call_module(layer.path, (x, weight, bias, quantizer, norm, of_input))
    call.meta.update(_description(last), module=node.meta["module"], contexts=node.meta["contexts"])
    for replaced in dict.fromkeys([last, node]):
        aten.replace(replaced, call)
