"""Turns a prepared graph into an integer program, in one pass from its inputs to its outputs.

An op becomes an integer one if its inputs lie on per-tensor grids, and its result goes to a per-tensor
quantizer, perhaps through a clamp. It then takes the place of all three. Any other op is copied.
"""

from __future__ import annotations

import operator
import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx, nn

from qk._capture import TrainableGraph, aten
from qk._capture.program import ANCHOR, within
from qk._ops.plan import dtype_name
from qk._paths import fetch, joined
from qk._text import first_few
from qk.deploy import runtime_forms
from qk.deploy.assembly import Assembly, Integers
from qk.deploy.aten_forms import (
    SELECTIONS,
    SHAPING,
    TABLES,
    average_of,
    clamp_of,
    is_written,
)
from qk.deploy.checks import expect_statistics
from qk.deploy.grid import Grid
from qk.deploy.layers import FloatLayer, IntegerLayer, StoredWeight
from qk.deploy.ops import Add, Constant, DequantizeActivation, QuantizeActivation, Rescale, Table
from qk.deploy.output_stage import OutputStage, OutputStages
from qk.deploy.packed import PackedGrid
from qk.deploy.pooling import AveragePool, Mean, Selection, Window
from qk.deploy.program import IntegerProgram, Probe
from qk.deploy.quantizers import (
    activation_grid,
    frozen_copy,
    has_static_grid,
    weight_grid,
    why_not_per_tensor,
)
from qk.deploy.runtimes import Runtime, runtime_for
from qk.quantization._bias import rounded_bias
from qk.quantization._graph.layer import Layer
from qk.quantization._op_schemas import CONCATENATING
from qk.quantization.spec import FakeQuantizeImplBase

_NO_GRID = "its input or output has no static per-tensor quantizer"


def _current_dtypes(prepared: TrainableGraph, graph: fx.Graph) -> dict[torch.dtype, torch.dtype]:
    """By the dtype at capture. prepare() may have run under autocast, and the model been converted since."""
    main = next((p.dtype for p in prepared.parameters() if p.is_floating_point()), torch.float32)
    floats = [node for node in graph.nodes if aten.is_float(node)]
    in_blocks = {node.meta["dtype"]: node.meta["dtype"] for node in floats if node.meta.get("contexts")}
    held = {
        node.meta["dtype"]: fetch(prepared, node.target).dtype
        for node in reversed(floats)
        if node.op == "get_attr"
    }
    return defaultdict(lambda: main, in_blocks | held)


def lower(prepared: nn.Module, target: str | Runtime = "xnnpack") -> IntegerProgram:
    """The integer ops of a model that was prepared in graph mode, with every quantizer on."""
    if not isinstance(prepared, TrainableGraph):
        raise ValueError(
            f"lower takes a model that was prepared in graph mode, not a {type(prepared).__name__}"
        )
    runtime, device = runtime_for(target), fetch(prepared, ANCHOR).device
    # No state could be loaded into inference tensors. Autocast would round a weight that the graph computes.
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        lowering = _Lowering(frozen_copy(prepared), runtime)
        program = lowering.run()
    if lowering.departures:
        warnings.warn(
            f"these ops round as their output's spec says, which {runtime.name} itself does not: "
            f"{first_few(lowering.departures)}. The device will differ, unless it is set to round that way",
            stacklevel=2,
        )
    return program


class _Lowering:
    """`prepared` is a frozen copy."""

    def __init__(self, prepared: TrainableGraph, runtime: Runtime) -> None:
        self.prepared, self.runtime = prepared, runtime
        self.source = prepared.inference_graph()
        for node in list(self.source.nodes):
            if getattr(self._module(node), "_is_bypassed", False):
                node.replace_all_uses_with(node.all_input_nodes[0])
                self.source.erase_node(node)
        self.out, self.stages = Assembly(prepared), OutputStages(prepared, runtime)
        self.dtypes = _current_dtypes(prepared, self.source)
        self.departures: list[str] = []  # the ops whose spec overrules the runtime's rounding
        self.more = runtime_forms.RuntimeForms(self.out, runtime) if prepared._qk_runtime else None
        self.constants: set[fx.Node] = set()  # the nodes that do not depend on the inputs

        # What stands for each node of the source. Integers are dequantized when a float op first reads them.
        self.integers: dict[fx.Node, Integers] = {}
        self.floats: dict[fx.Node, fx.Node] = {}
        self.absorbed: dict[fx.Node, fx.Node] = {}  # these are good for their shapes only

    def run(self) -> IntegerProgram:
        for node in self.source.nodes:
            if node.op != "placeholder" and self.constants.issuperset(node.all_input_nodes):
                self.constants.add(node)
            if node not in self.integers and node not in self.absorbed:
                self._lower(node)
            if is_written(node) and node in self.integers:  # what is written to it is off the grid
                self._as_float(node)
                del self.integers[node]
        return self.out.finish()

    def _lower(self, node: fx.Node) -> None:
        module, name = self._module(node), aten.name_of(node)
        if isinstance(module, Layer):
            self._layer(node, module)
        elif isinstance(module, FakeQuantizeImplBase):
            self._quantizer(node, module)
        elif name in ("sym_size", "sym_numel"):
            self.floats[node] = self.out.graph.node_copy(node, self._as_any)
        elif not (self._move(node, name) or self._arithmetic(node, name) or self._for_runtime(node, name)):
            self._copy(node, name)

    def _layer(self, node: fx.Node, op: Layer) -> None:
        source = node.all_input_nodes[0]
        arguments: Any = fx.node.map_arg(node.args[1:5], self._evaluate)
        weight, bias, quantizer, norm = arguments
        expect_statistics(f"after {op.name}", norm)  # a call of F.batch_norm has no name
        weight, bias = op.fold(weight, bias, norm)
        grid = weight_grid(f"{op.name}: its weight", quantizer, weight)
        if grid is None:
            weight, reason = quantizer(weight), "a plug-in quantizes its weight, which stays float"
        elif isinstance(grid, PackedGrid):
            reason = f"its weight is packed as {quantizer.spec}"
        elif op.kind == "conv_transpose" and not self.more:
            reason = "a transposed convolution has no integer form without a config's runtime"
        elif not grid.per_tensor and grid.axis != (op.kind == "conv_transpose"):
            reason = f"its weight is quantized {quantizer.spec.granularity}"
        elif source not in self.integers:
            reason = "its input has no static per-tensor quantizer"
        else:
            self._integer_layer(node, op, weight, bias, grid)
            return
        if bias is not None and isinstance(of_input := node.args[5], fx.Node):  # under quantize_bias
            bias = rounded_bias(bias, fetch(self.prepared, of_input.target), quantizer)
        result = self.out.call(op.name, FloatLayer(op, weight, bias, grid), self._as_float(source))
        result.meta = node.meta
        self.floats[node], self.out.float_ops[result] = result, (op.name, reason)
        self._probe(result, node, f"{op.kind} in float")

    def _integer_layer(
        self, node: fx.Node, op: Layer, weight: Tensor, bias: Tensor | None, grid: Grid
    ) -> None:
        x, stage = self.integers[node.all_input_nodes[0]], self.stages.after(node)
        output_grid = None if stage is None else self._requantized(op.name, stage.clamped)
        layer = IntegerLayer(op, weight, bias, x.grid, grid, output_grid, self.runtime)
        result = self.out.call(op.name, layer, x.node)
        if stage is None:
            self._probe(result, node, op.kind)
            self.floats[node] = self._dequantize(node, result, layer.accumulator_grid())
        else:
            self._end(result, stage, op.kind)

    def _quantizer(self, node: fx.Node, quantizer: FakeQuantizeImplBase) -> None:
        """One that no op before it has absorbed."""
        name, (source,) = quantizer.name.replace(".", "_"), node.all_input_nodes
        relu = bool(node.kwargs.get("relu"))
        is_constant = source in self.constants if self.more else source.op == "get_attr"
        if is_constant and not relu and not source.meta.get("mutated"):
            self._parameter(node, source, quantizer)
        elif stage := self.stages.starting_at(node):
            if (x := self.integers.get(source)) is None:
                result = self.out.call(
                    name, QuantizeActivation(stage.clamped, self.runtime), self._as_float(source)
                )
                self._end(result, stage, "quantize")
            elif x.grid is stage.grid and not relu:
                self.integers[node] = x
            else:
                self._requantize(name, x, stage)
        else:
            value = self._as_float(source)
            if not has_static_grid(quantizer):
                result = self.floats[node] = self.out.call(name, quantizer, value, **node.kwargs)
            else:
                grid = activation_grid(quantizer, len(node.meta["shape"]))
                value = self.out.graph.call_function(torch.ops.aten.relu.default, (value,)) if relu else value
                result = self.out.call(name, QuantizeActivation(grid, self.runtime), value)
                self.floats[node] = self._dequantize(node, result, grid)
            self.out.float_ops[result] = name, str(why_not_per_tensor(quantizer))
            self._probe(result, node, "fake-quant" + " + relu" * relu)

    def _parameter(self, node: fx.Node, source: fx.Node, quantizer: FakeQuantizeImplBase) -> None:
        name, values = (
            str(source.target) if source.op == "get_attr" else quantizer.name,
            self._evaluate(source),
        )
        if (grid := weight_grid(name, quantizer, values)) is None:
            self.floats[node] = self.out.call(quantizer.name, quantizer, self._as_float(source))
            self.out.float_ops[self.floats[node]] = name, "a plug-in does its rounding"
        elif isinstance(grid, Grid) and grid.per_tensor:
            grid = grid if quantizer.is_dynamic else self.stages.grids.setdefault(quantizer, grid)
            self.integers[node] = Integers(self.out.call(name, Constant(values, grid)), grid)
        else:
            self.floats[node] = self.out.call(name, StoredWeight(values, grid))

    def _move(self, node: fx.Node, name: str) -> bool:
        """Lowers an op that leaves values on their grid."""
        is_item = node.target is operator.getitem
        if not (is_item or name in SHAPING | SELECTIONS | CONCATENATING):
            return False
        sources: Any = node.args[0] if name in CONCATENATING else node.args[:1]
        x, *others = (self.integers.get(source) for source in sources)
        if x is None or any(other is None or other.grid is not x.grid for other in others):
            return False
        if name == "pad" and aten.arguments_of(node)["value"]:
            return False

        if name in SELECTIONS:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._as_any)
            _, op, overload = str(node.target).split(".")
            result = self.out.call(self._name(node), Selection(op, overload, x.grid), *args, **kwargs)
        else:
            result = self.out.graph.node_copy(node, self._as_any)
        if is_item and not aten.is_float(node):  # a pooling's indices
            self.floats[node] = result
        else:
            self.integers[node] = Integers(result, x.grid)
        return True

    def _arithmetic(self, node: fx.Node, name: str) -> bool:
        """Lowers an add, a table, an average or a clamp."""
        operands: Any = node.args[: 2 if name == "add" else 1] if name else ()
        if not operands or not all(isinstance(x, fx.Node) and x in self.integers for x in operands):
            return False
        x, *others = (self.integers[operand] for operand in operands)
        label = self._name(node)

        if clamp_of(node):
            if stage := self.stages.starting_at(node):
                self._requantize(label, x, stage)
            return stage is not None
        if (stage := self.stages.after(node)) is None:
            return False

        module: nn.Module
        if name == "add" and aten.arguments_of(node)["alpha"] == 1:
            module = Add(x.grid, others[0].grid, stage.clamped, self.runtime)
            self._note_rounding(label, stage.grid)
        elif name in TABLES:
            module = Table(name, x.grid, stage.clamped, self.runtime)
        elif (average := average_of(node)) is None:
            return False
        else:
            grids = x.grid, self._requantized(label, stage.clamped)
            if isinstance(average, Window):
                module = AveragePool(label, average, *grids, self.runtime)
            else:
                module = Mean(label, average.dims, average.keepdim, *grids, self.runtime)
                module._check_count(average.least_count)
        self._end(self.out.call(label, module, x.node, *(other.node for other in others)), stage, name)
        return True

    def _for_runtime(self, node: fx.Node, name: str) -> bool:
        tensors = filter(aten.is_float, node.all_input_nodes)
        if not (self.more and name in runtime_forms.NAMES and all(x in self.integers for x in tensors)):
            return False
        if (stage := self.stages.after(node)) is None:
            return False
        arguments = fx.node.map_arg(aten.arguments_of(node), self._with_grid)
        if (result := self.more.call(node, self._name(node), arguments, stage)) is not None:
            self._note_rounding(self._name(node), stage.grid)
            self._end(result, stage, name)
        return result is not None

    def _requantize(self, name: str, x: Integers, stage: OutputStage) -> None:
        module = Rescale(x.grid, self._requantized(name, stage.clamped), self.runtime)
        self._end(self.out.call(name, module, x.node), stage, "requantize")

    def _copy(self, node: fx.Node, name: str) -> None:
        result = self.floats[node] = self.out.graph.node_copy(node, self._as_float)
        computes = node.op == "call_module" or (name and name not in SHAPING)
        if computes and any(map(aten.is_float, node.all_input_nodes)):
            if name in aten.LAYERS:
                reason = "its weight is not quantized"
            elif name in CONCATENATING:
                reason = "its inputs do not share one static per-tensor quantizer"
            elif name in SELECTIONS | TABLES | {"add"} or clamp_of(node) or average_of(node):
                on_grids = all(x in self.integers for x in node.all_input_nodes) and self.stages.after(node)
                reason = "it has no integer form with these arguments" if on_grids else _NO_GRID
            else:
                reason = "it has no integer form" + " under this config" * (name in runtime_forms.NAMES)
            self.out.float_ops[result] = str(node.target) if not name else self._name(node), reason

    def _end(self, result: fx.Node, stage: OutputStage, op: str) -> None:
        *inside, last = stage.nodes
        self.absorbed.update(dict.fromkeys(inside, result))
        self.integers[last] = Integers(result, stage.grid)
        if last.op == "call_module":  # a quantizer, or a layer before a table
            self._probe(result, last, op + stage.suffix)

    def _requantized(self, name: str, grid: Grid) -> Grid:
        """Checks that the runtime can requantize onto the grid."""
        if grid.dtype not in self.runtime.output_dtypes:
            bits = max(dtype.itemsize for dtype in self.runtime.output_dtypes) * 8
            raise ValueError(
                f"{name}: its output is {dtype_name(grid.dtype)}, but the target {self.runtime.name!r} "
                f"requantizes to {bits} bits only"
            )
        self._note_rounding(name, grid)
        return grid

    def _note_rounding(self, name: str, grid: Grid) -> None:
        if grid.has_own_rounding and grid.rounding != self.runtime.rounding:
            self.departures.append(name)

    def _evaluate(self, node: fx.Node) -> Any:
        """The value of a node that does not depend on the inputs."""
        if node.op == "get_attr":
            return fetch(self.prepared, node.target)
        function = node.target if callable(node.target) else fetch(self.prepared, node.target)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._evaluate)
        return within(
            node.meta.get("contexts", ()), fetch(self.prepared, ANCHOR).device, function, args, kwargs
        )

    def _probe(self, result: fx.Node, reference: fx.Node, op: str) -> None:
        calls = sorted(self.source.find_nodes(op="call_module", target=reference.target))
        self.out.probes[result] = Probe(op, str(reference.target), calls.index(reference))

    def _dequantize(self, node: fx.Node, integers: fx.Node, grid: Grid) -> fx.Node:
        return self.out.call(
            "dequantize", DequantizeActivation(grid, self.dtypes[node.meta["dtype"]]), integers
        )

    def _as_float(self, node: fx.Node) -> fx.Node:
        if node not in self.floats:
            self.floats[node] = self._dequantize(node, *self.integers[node])
        return self.floats[node]

    def _as_any(self, node: fx.Node) -> fx.Node:
        """Integers if there are any."""
        if node in self.integers:
            return self.integers[node].node
        return self.absorbed.get(node) or self.floats[node]

    def _with_grid(self, node: fx.Node) -> Any:
        return self.integers.get(node) or self._as_any(node)

    def _module(self, node: fx.Node) -> nn.Module | None:
        return fetch(self.prepared, node.target) if node.op == "call_module" else None

    def _name(self, node: fx.Node) -> str:
        """That of the user's module, if the op may be all that it does, as in an nn.MaxPool2d."""
        owner: str = node.meta.get("module", "")
        is_leaf = owner and not any(self.prepared.get_submodule(owner).children())
        return owner if is_leaf else joined(owner, aten.name_of(node))
