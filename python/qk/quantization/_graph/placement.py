"""Graph mode from end to end: capture, match, share, and build the quantizers, the layers and the module."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import partial
from typing import Any

from torch import Tensor, fx, nn

from qk._capture import CapturedModel, aten
from qk._capture.attributes import share_attributes
from qk._capture.module import attach
from qk._capture.tree import is_torch_leaf
from qk._paths import Names, fetch, joined
from qk._torch import pytree
from qk._training import save_codes
from qk.quantization._graph.annotation import Request, annotation
from qk.quantization._graph.hooks import explain_hooks
from qk.quantization._graph.layer import Layer
from qk.quantization._graph.matching import annotate
from qk.quantization._graph.report import explain_float
from qk.quantization._graph.rewrite import PlannedLayer, rewrite
from qk.quantization._graph.runtime_ops import decompose
from qk.quantization._graph.sharing import PlannedQuantizer, Sharing
from qk.quantization._masks import gives_mask, is_mask
from qk.quantization._op_schemas import OP_SCHEMAS, OTHER, Axes
from qk.quantization._placement import Placement, Site
from qk.quantization._running import copy_of, is_sharded, run_example
from qk.quantization.config import QuantizerConfig
from qk.quantization.spec import FakeQuantizeImplBase


def place(
    model: nn.Module, config: QuantizerConfig, example: tuple[Any, ...], dynamic_shapes: Any
) -> Placement:
    """Its module is new, and shares the model's parameters and buffers. It has observed the example."""
    if is_sharded(model):
        raise ValueError(
            "graph mode cannot capture a sharded model. Use eager mode, or shard after prepare()"
        )
    placement = Placement(model, config)
    captured = CapturedModel(model, copy_of(example), dynamic_shapes, partial(decompose, config))
    placement.warnings += captured.warnings
    annotate(captured, placement.configs, config.runtime is not None)
    planner = _GraphPlanner(placement, captured, config.runtime is not None)
    explain_float(placement, captured.modes, planner.layers, planner.label)

    placement.model = prepared = captured.build(partial(rewrite, planner.quantizers, planner.layers))
    prepared._qk_runtime = config.runtime
    if config.save_codes:
        prepared._qk_context = save_codes
    for module, path in planner.paths.items():
        attach(prepared, path, module.to(captured.device).train(model.training))
    used = {node.target for node in prepared.training_graph().nodes}
    if idle := [site.name for site in placement.sites if planner.paths[site.quantizer] not in used]:
        placement.warnings.append(
            f"{', '.join(idle)} run only in eval mode: set their ranges in calibration_mode()"
        )
    placement.warnings += explain_hooks(model, placement)
    share_attributes(model, prepared, placement.preserved)
    placement.revise(placement.on_masks(planner.quantizers_on(_masks(captured, example))))
    run_example(prepared, copy_of(example))
    return placement


class _GraphPlanner:
    """Builds the quantizers and layers that the annotations call for, and names them."""

    def __init__(self, placement: Placement, captured: CapturedModel, for_runtime: bool) -> None:
        self.paths: dict[nn.Module, str] = {}  # in the prepared model
        self.quantizers: dict[PlannedQuantizer, str] = {}
        self.layers: dict[fx.Node, PlannedLayer] = {}
        self._placement, self._captured = placement, captured
        self._sharing = Sharing(captured.graph, placement.configs, for_runtime)
        self._sites: dict[PlannedQuantizer, Site] = {}
        self._labels: dict[fx.Node, str] = {}
        self._label_names, self._path_names = Names(), Names()

        by_value = defaultdict(list)
        for planned in self._sharing.all:
            for point in planned.points:
                by_value[point.value].append(planned)
        for node in captured.graph.nodes:
            if (request := annotation(node).weight) is not None:
                self._add_layer(node, request)
            for planned in by_value[node]:
                if planned not in self._sites:
                    self._add_quantizer(planned)

    def label(self, node: fx.Node) -> str:
        """The module's name for one of torch's layers, and else that and the op's: "fc", or "block.add"."""
        if node not in self._labels:
            name, op = node.meta["module"], aten.name_of(node)
            module = self._captured.model.get_submodule(name)
            has_weight = "weight" in (*module._parameters, *getattr(module, "parametrizations", ()))
            is_layer = is_torch_leaf(module) or (op in aten.LAYERS and has_weight)
            self._labels[node] = self._label_names.claim(name if is_layer else joined(name, op or node.name))
        return self._labels[node]

    def quantizers_on(self, values: set[fx.Node]) -> list[FakeQuantizeImplBase]:
        return [
            site.quantizer
            for planned, site in self._sites.items()
            if any(p.value in values for p in planned.points)
        ]

    def _path(self, scope: str, name: str, module: nn.Module) -> str:
        if module not in self.paths:
            # The prefix keeps a name such as "train" or "0" clear of nn.Module's own and of Python's rules.
            self.paths[module] = self._path_names.claim(f"{scope}.at_" + re.sub(r"\W", "_", name))
        return self.paths[module]

    def _site(self, name: str, request: Request, owners: list[fx.Node], axes: Axes, **options: Any) -> Site:
        modules, schedule = (node.meta["module"] for node in owners), request.config.qat_schedule
        site = self._placement.add(name, request.spec, schedule, modules, axes, **options)
        self._path("_qk_quantizers", site.name, site.quantizer)
        return site

    def _add_quantizer(self, planned: PlannedQuantizer) -> None:
        first, value = planned.named_after, planned.points[0].value
        tie = first.axes and (value.name, None, first.axes)  # as a layer's weight has
        if first.is_weight:  # a parameter of an op that is not a layer
            op, rank = OP_SCHEMAS.get(aten.name_of(first.node), OTHER), len(value.meta["shape"])
            is_right_factor = op.kind == "matmul" and aten.operands_of(first.node)[-1] is value
            axes = first.axes or (op if is_right_factor else OTHER).weight_axes(1, rank)
            name = str(value.target) if value.op == "get_attr" else joined(self.label(first.node), "weight")
        else:
            name = first.name or joined(self.label(_nodes_served(first)[0]), first.role)
            axes = _activation_axes(planned.request.node)
        owners = [node for request in planned.served for node in _nodes_served(request)]
        spec, fixed = self._sharing.settled(planned)
        site = self._site(name, planned.request._replace(spec=spec), owners, axes, fixed=fixed, tie=tie)
        self._sites[planned], self.quantizers[planned] = site, self.paths[site.quantizer]

    def _add_layer(self, node: fx.Node, request: Request) -> None:
        op, options, name = OP_SCHEMAS[aten.name_of(node)], aten.arguments_of(node), self.label(node)
        x, weight, bias = (options.pop(keyword) for _, keyword in op.operands)
        layer, norm, shape = Layer(name, op.kind, options), _norm_to_fold(node), weight.meta["shape"]
        if norm is not None:
            self.label(norm)  # so that an unfolded call of it is numbered as the second
            self._placement.folded.append((layer, request.config.qat_schedule))

        # A module that is called twice, or a tied weight, has one quantizer, unless it is folded differently.
        axes, owners = op.weight_axes(1, len(shape)), [node] if norm is None else [node, norm]
        tie = weight.name, norm and tuple(each.name for each in norm.all_input_nodes[1:]), axes
        site = self._site(joined(name, "weight"), request, owners, axes, tie=tie)

        planned, input_path = self._sharing.read_by(node, x), None
        if self._placement.quantize_bias and (norm is not None or bias is not None):
            steps = self._sites[planned].quantizer if planned else None, site.quantizer
            channels = shape[1] * options["groups"] if op.kind == "conv_transpose" else shape[0]
            if (
                self._placement.may_round_bias(joined(name, "bias"), *steps, shape, axes, channels)
                and planned
            ):
                input_path = self.quantizers[planned]
        path = self._path("_qk_layers", name, layer)
        self.layers[node] = PlannedLayer(path, self.paths[site.quantizer], norm, input_path)


def _masks(captured: CapturedModel, example: tuple[Any, ...]) -> set[fx.Node]:
    tensors = [leaf for leaf in pytree.tree_leaves(example) if isinstance(leaf, Tensor)]
    given = dict(zip(captured.graph.find_nodes(op="placeholder"), tensors, strict=False))
    held = captured.graph_module()
    found: set[fx.Node] = set()
    for node in filter(aten.is_float, captured.graph.nodes):
        if node.op == "placeholder":
            is_one = is_mask(given.get(node))
        elif node.op == "get_attr":
            is_one = is_mask(fetch(held, node.target))
        else:
            takes_one = not found.isdisjoint(node.all_input_nodes)
            is_one = gives_mask(aten.name_of(node), (*node.args, *node.kwargs.values()), takes_one)
        found |= {node} if is_one else set()
    return found


def _nodes_served(request: Request) -> list[fx.Node]:
    return (request.role == "output" and annotation(request.node).match) or [request.node]


def _norm_to_fold(layer: fx.Node) -> fx.Node | None:
    """The batch norm after it in its match, if no quantizer comes between them."""
    for norm in aten.readers_of(layer):
        foldable = aten.name_of(norm) == "batch_norm" and not norm.meta["why_unfoldable"]
        if (
            foldable
            and norm in annotation(layer).match
            and not (annotation(layer).output or annotation(norm).inputs)
        ):
            return norm
    return None


def _activation_axes(node: fx.Node) -> Axes:
    """Those of the layer, or of the last one before an element-wise op."""
    while aten.name_of(node) not in aten.LAYERS:
        shape = node.meta.get("shape")
        if not (alike := [x for x in node.all_input_nodes if aten.is_float(x) and x.meta["shape"] == shape]):
            return Axes()
        node = max(alike)  # the latest
    weight = aten.arguments_of(node)["weight"]
    return OP_SCHEMAS[aten.name_of(node)].activation_axes(len(weight.meta["shape"]))
