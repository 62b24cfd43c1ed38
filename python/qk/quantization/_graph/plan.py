"""Builds the quantizers and layers that the annotations call for, and names them."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import fx, nn

from qk.quantization._bias import why_bias_is_float
from qk.quantization._graph import ops
from qk.quantization._graph.annotation import Wish, annotation
from qk.quantization._graph.grids import FIXED_GRIDS, Grid, Grids
from qk.quantization._graph.layer import Kind, Layer
from qk.quantization._graph.module import LAYERS, QUANTIZERS
from qk.quantization._graph.tree import is_torch_leaf
from qk.quantization._placement import FoldedNorm, Site, joined, unused_name
from qk.quantization.spec import FakeQuantizeImplBase
from qk.quantization.spec._factory import make_quantizer


@dataclass(frozen=True)
class PlannedLayer:
    """The strings are paths in the prepared model."""

    path: str
    weight_quantizer: str
    norm: fx.Node | None
    input_quantizer: str | None  # if it rounds its bias


class Plan:
    def __init__(
        self, graph: fx.Graph, grids: Grids, model: nn.Module, device: torch.device, quantize_bias: bool
    ) -> None:
        self.modules: dict[str, nn.Module] = {}  # by path in the prepared model
        self.sites: dict[str, Site] = {}  # the same
        self.paths: dict[Grid, str] = {}
        self.layers: dict[fx.Node, PlannedLayer] = {}
        self.norms: list[FoldedNorm] = []
        self.float_biases: dict[str, str] = {}
        self._grids, self._model, self._device, self._quantize_bias = grids, model, device, quantize_bias
        self._labels: dict[fx.Node, str] = {}
        self._weight_quantizers: dict[Hashable, str] = {}

        for node in graph.nodes:
            if annotation(node).weight is not None:
                self._add_layer(node)
            for grid in grids.all:
                if grid not in self.paths and any(tap.value is node for tap in grid.taps):
                    self._add_grid(grid)

    def label(self, node: fx.Node) -> str:
        """The module's name for one of torch's layers, and else that and the op's: "fc", or "block.add"."""
        if node not in self._labels:
            name = node.meta["module"]
            module = self._model.get_submodule(name)
            is_layer = is_torch_leaf(module) or (ops.name_of(node) in ops.WEIGHTED and _has_weight(module))
            stem = name if is_layer else joined(name, ops.name_of(node) or node.name)
            self._labels[node] = unused_name(stem, set(self._labels.values()))
        return self._labels[node]

    def _add_grid(self, grid: Grid) -> None:
        namesake, value = grid.namesake, grid.taps[0].value
        if namesake.is_weight:
            name, axes = str(value.target), _parameter_axes(value, namesake.node)
        else:
            axis = _channel_axis(grid.wish.node)
            name, axes = joined(self.label(_nodes_served(namesake)[0]), namesake.role), (axis, axis)
        fixed = FIXED_GRIDS[grid.fixed][1] if grid.fixed else None
        owners = [node for wish in grid.served for node in _nodes_served(wish)]
        self.paths[grid] = self._add_quantizer(name, grid.wish._replace(spec=grid.spec), axes, owners, fixed)

    def _add_quantizer(
        self,
        name: str,
        wish: Wish,
        axes: tuple[int | None, int | None],
        owners: Iterable[fx.Node],
        fixed: tuple[float, int] | None = None,
    ) -> str:
        name = unused_name(name, {site.name for site in self.sites.values()})
        quantizer = make_quantizer(
            wish.spec,
            is_weight=wish.is_weight,
            channel_axis=axes[0],
            reduction_axis=axes[1],
            fixed=fixed,
            name=name,
        )
        path = self._add_module(QUANTIZERS, name, quantizer.to(self._device))
        self.sites[path] = Site(name, quantizer, (), wish.config.qat_schedule)
        self._add_owners(path, owners)
        return path

    def _add_owners(self, path: str, nodes: Iterable[fx.Node]) -> None:
        owners = (*self.sites[path].owners, *(node.meta["module"] for node in nodes))
        self.sites[path] = replace(self.sites[path], owners=tuple(dict.fromkeys(owners)))

    def _add_module(self, scope: str, name: str, module: nn.Module) -> str:
        # The prefix keeps a name such as "train" or "0" clear of nn.Module's own and of Python's rules.
        path = unused_name(f"{scope}.at_" + re.sub(r"\W", "_", name), self.modules)
        self.modules[path] = module
        return path

    def _add_layer(self, node: fx.Node) -> None:
        wish, options, name = annotation(node).weight, ops.arguments_of(node), self.label(node)
        assert wish is not None
        x, weight, _ = (options.pop(argument) for argument in ("input", "weight", "bias"))
        kind = _kind(node)
        layer = Layer(name, kind, {key: _plain(value) for key, value in options.items()})
        norm = _norm_to_fold(node)
        if norm is not None:
            self.norms.append(FoldedNorm(self.label(norm), layer, wish.config.qat_schedule))

        # A module that is called twice, or a tied weight, has one quantizer, unless it is folded differently.
        axes = (1, 0) if kind == "conv_transpose" else (0, 1)
        key = weight, norm and tuple(norm.all_input_nodes[1:]), wish.spec, wish.config.qat_schedule, axes
        if key not in self._weight_quantizers:
            self._weight_quantizers[key] = self._add_quantizer(joined(name, "weight"), wish, axes, ())
        quantizer = self._weight_quantizers[key]
        self._add_owners(quantizer, [node] if norm is None else [node, norm])

        has_bias = norm is not None or ops.arguments_of(node)["bias"] is not None
        grid = self._grids.read_by(node, x)
        rounds = self._quantize_bias and has_bias and self._can_round_bias(node, grid, quantizer, axes[0])
        input_quantizer = self.paths[grid] if grid and rounds else None
        self.layers[node] = PlannedLayer(
            self._add_module(LAYERS, name, layer), quantizer, norm, input_quantizer
        )

    def _can_round_bias(self, node: fx.Node, grid: Grid | None, weight_quantizer: str, axis: int) -> bool:
        arguments = ops.arguments_of(node)
        shape = arguments["weight"].meta["shape"]
        channels = shape[axis] * (arguments["groups"] if _kind(node) == "conv_transpose" else 1)
        of_input: FakeQuantizeImplBase | None = self.sites[self.paths[grid]].quantizer if grid else None
        reason = why_bias_is_float(of_input, self.sites[weight_quantizer].quantizer, shape, axis, channels)
        if reason:
            self.float_biases[joined(self.label(node), "bias")] = reason
        return not reason


def _has_weight(module: nn.Module) -> bool:
    return "weight" in (*module._parameters, *getattr(module, "parametrizations", ()))


def _plain(option: object) -> object:
    return tuple(option) if isinstance(option, list) else option


def _kind(node: fx.Node) -> Kind:
    name = ops.name_of(node)
    return "linear" if name == "linear" else "conv" if name in ops.CONVOLUTIONS else "conv_transpose"


def _nodes_served(wish: Wish) -> list[fx.Node]:
    return (wish.role == "output" and annotation(wish.node).match) or [wish.node]


def _norm_to_fold(layer: fx.Node) -> fx.Node | None:
    """The batch norm after it in its match, if no quantizer comes between them."""
    for norm in ops.readers_of(layer):
        foldable = ops.name_of(norm) == "batch_norm" and not norm.meta["why_unfoldable"]
        if (
            foldable
            and norm in annotation(layer).match
            and not (annotation(layer).output or annotation(norm).inputs)
        ):
            return norm
    return None


def _parameter_axes(parameter: fx.Node, reader: fx.Node) -> tuple[int | None, int | None]:
    """That of the output channels, and the summed one, for an op that is not a layer."""
    last = len(parameter.meta["shape"]) - 1
    is_right_factor = ops.name_of(reader) in ops.MATRIX_PRODUCTS and ops.operands_of(reader)[-1] is parameter
    return (last, last - 1) if is_right_factor and last > 0 else (0, last)


def _channel_axis(node: fx.Node) -> int | None:
    """That of the layer, or of the last one before an element-wise op. It counts from the end."""
    while ops.name_of(node) not in ops.WEIGHTED:
        alike = [
            x for x in node.all_input_nodes if ops.is_float(x) and x.meta["shape"] == node.meta.get("shape")
        ]
        if not alike:
            return None
        node = max(alike)  # the latest
    return 1 - len(ops.arguments_of(node)["weight"].meta["shape"])
