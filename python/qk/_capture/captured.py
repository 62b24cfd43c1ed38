"""A model's graphs, one for each mix of modes, and the module that is built from edited copies of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx, nn

from qk import _torch
from qk._capture import aten
from qk._capture.export import capture, fixed_batch
from qk._capture.flatten import Constants, main_device
from qk._capture.inference import expect_same_without_gradients
from qk._capture.modes import Modes, Switch, by_mode, compare_modes
from qk._capture.module import GraphModel, Scope, TrainableGraph, TrainableSequence, Variants
from qk._capture.overrides import overrides_of, overrides_train
from qk._capture.program import ANCHOR, Program
from qk._capture.tree import is_plain_norm, is_torch_leaf, mirror
from qk._paths import joined


class CapturedModel:
    """Capturing leaves the model as it was. What cannot be captured faithfully raises RuntimeError.

    Attributes:
        graph: That of eval mode, which is the one that is deployed. flatten.py describes its nodes.
        warnings: What the graphs will do differently from the model.
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: tuple[Any, ...],
        dynamic_shapes: Any = None,
        simplify: Callable[[fx.Graph], None] = lambda graph: None,  # edits each mode's graph alike
    ) -> None:
        self.model, self.device = model, main_device(model, inputs)
        self._constants = Constants(self.device)
        captures = capture(model, inputs, dynamic_shapes, self._constants)
        for each in captures:
            simplify(each.graph)
        expect_same_without_gradients(model, inputs, self.device)
        custom = [name for name, m in model.named_modules() if not (is_torch_leaf(m) or is_plain_norm(m))]
        self.modes = compare_modes(captures, custom)
        self.graph, self._convention = captures[0].graph, captures[0].convention
        self.warnings = list(dict.fromkeys(warning for each in captures for warning in each.warnings))
        if dynamic_shapes is None and (size := fixed_batch(captures)) is not None:
            self.warnings.append(
                "the model's code fixes its first input's first size, "
                f"so the prepared model takes only {size}"
            )

    def graph_module(self) -> fx.GraphModule:
        """`graph` itself, with the attributes that it reads."""
        return fx.GraphModule(self._furnished(GraphModel(self._convention, self.graph)), self.graph)

    def build(self, edit: Callable[[GraphCopy], None] = lambda copy: None) -> TrainableGraph:
        """A module that shares the model's tensors, and runs the graphs as `edit` leaves them."""

        def edited(index: int, deployed: bool = False) -> fx.Graph:
            edit(copy := GraphCopy(self.modes, index, deployed))
            return copy.finish()

        programs = {}
        for index, each in enumerate(self.modes.captures):
            flags = tuple(each.flags[name] for name in self.modes.watched)
            if flags not in programs:
                programs[flags] = list(flags), each.convention, Program(edited(index))
        kind = TrainableSequence if isinstance(self.model, nn.Sequential) else TrainableGraph
        built = kind(self._convention, edited(0, True), Variants(self.modes.watched, list(programs.values())))
        self._furnished(built)
        for name, module in self.model.named_modules():
            if overrides_train(module) and isinstance(scope := built.get_submodule(name), Scope):
                scope._qk_overrides = {mode: overrides_of(module, mode) for mode in (False, True)}
        return built

    def _furnished(self, root: GraphModel) -> GraphModel:
        mirror(self.model, root)
        anchor = root.get_buffer(ANCHOR).to(self.device)
        for name, tensor in {ANCHOR: anchor, **self._constants.tensors}.items():
            root.register_buffer(name, tensor, persistent=False)
        return root


class GraphCopy:
    """One mode's graph, to be edited.

    Attributes:
        twins: From each node of the eval graph to the same op here, if this mode has it.
        deployed: This is eval mode's for good, and will lose the ops and blocks that do nothing there.
    """

    def __init__(self, modes: Modes, index: int, deployed: bool) -> None:
        self.graph, self.deployed = fx.Graph(), deployed
        copies: dict[fx.Node, fx.Node] = {}
        for node in modes.captures[index].graph.nodes:
            copies[node] = self.graph.node_copy(node, copies.__getitem__)
        self.twins = {node: copies[twin] for node, twin in modes.twins[index].items()}
        self._switches = {
            self.twins[node]: found for node, found in modes.switches.items() if node in self.twins
        }

    def is_fixed(self, node: fx.Node) -> bool:
        """Whether none of its arguments depends on the mode."""
        return node not in self._switches

    def settle_modes(self) -> None:
        """Has arguments that depend on the mode follow it. Until then, twins have the same operands."""
        if self.deployed:
            for node in list(self.graph.nodes):
                if aten.name_of(node) in aten.DROPOUTS and not aten.arguments_of(node)["train"]:
                    aten.replace(node, aten.operands_of(node)[0])
        while self._switches and not self.deployed:
            self._switch_by_mode(*self._switches.popitem())

    def finish(self) -> fx.Graph:
        self.settle_modes()
        for node in list(self.graph.nodes):
            if self.deployed:
                blocks = node.meta.get("contexts", ())
                node.meta["contexts"] = tuple(
                    block for block in blocks if block[0] == "autocast" and block[3]
                )
            if "norm" in node.meta:
                with self.graph.inserting_before(node):
                    call = self.graph.call_module(node.meta["norm"], node.args[:1])
                call.meta.update(node.meta)
                aten.replace(node, call)
        for node in self.graph.find_nodes(op="get_attr"):
            if not node.users:
                self.graph.erase_node(node)
        return self.graph

    def _switch_by_mode(self, node: fx.Node, switches: dict[str, Switch]) -> None:
        arguments = aten.arguments_of(node)
        with self.graph.inserting_before(node):
            for name, (module, *values) in switches.items():
                training = self.graph.get_attr(joined(module, "training"))
                arguments[name] = self.graph.call_function(by_mode, (training, *values))
        given = {*list(arguments)[: len(node.args)], *node.kwargs, *switches}
        positional = [each.name for each in _torch.schema_of(node.target).arguments if not each.kwarg_only]
        while positional[-1] not in given:
            positional.pop()
        node.args = tuple(arguments[name] for name in positional)
        node.kwargs = {name: arguments[name] for name in sorted(given) if name not in positional}
