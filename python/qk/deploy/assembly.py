"""Collects the integer program's calls, and names them as closely after the user's as it can."""

from __future__ import annotations

import copy
import itertools
import re
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from qk._capture import TrainableGraph
from qk._capture.program import ANCHOR
from qk._paths import Names, fetch
from qk.deploy.grid import Grid
from qk.deploy.layers import FloatLayer, IntegerLayer
from qk.deploy.program import Instruction, IntegerProgram, Probe, Reference

_NAMED = ("call_module", "get_attr")


class Integers(NamedTuple):
    node: fx.Node
    grid: Grid


def _ancestors(path: str) -> list[str]:
    return list(itertools.accumulate(path.split("."), "{}.{}".format))[:-1]


class Assembly:
    def __init__(self, prepared: TrainableGraph) -> None:
        self.graph = fx.Graph()
        self.probes: dict[fx.Node, Probe] = {}
        self.float_ops: dict[fx.Node, tuple[str, str]] = {}  # the name and the reason
        self._prepared = prepared
        self._modules: dict[fx.Node, nn.Module] = {}

    def call(self, name: str, module: nn.Module, *args: Any, **kwargs: Any) -> fx.Node:
        """Adds a call of a copy of the module, so that no two share a grid's buffers."""
        node = self.graph.call_module(re.sub(r"[^\w.]+", "_", name).strip("._") or "layer", args, kwargs)
        self._modules[node] = copy.deepcopy(module)
        return node

    def finish(self) -> IntegerProgram:
        self.graph.eliminate_dead_code(lambda node: node.op not in _NAMED and node.is_impure())
        members = self._name_members()
        names = {node: node.target if node.op in _NAMED else f"%{node.name}" for node in self.graph.nodes}
        references: dict[fx.Node, Any] = {node: Reference(name) for node, name in names.items()}
        instructions, float_ops, labels = [], {}, Names()
        for node in self.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), references.__getitem__)
            if node.op in ("call_module", "call_function"):
                op: Any = members[node.target] if node.op == "call_module" else node.target
                blocks = node.meta.get("contexts", ()) if node in self.float_ops else ()
                instructions.append(
                    Instruction(names[node], op, args, dict(kwargs), blocks, self.probes.get(node))
                )
            if node in self.float_ops:
                name, reason = self.float_ops[node]
                float_ops[labels.claim(node.target if node in self._modules else name)] = reason

        inputs = [names[node] for node in self.graph.find_nodes(op="placeholder")]
        constants = {name: member for name, member in members.items() if isinstance(member, Tensor)}
        (outputs,), device = args, fetch(self._prepared, ANCHOR).device  # the last node is the output
        return IntegerProgram(
            inputs, constants, instructions, outputs, float_ops, self._prepared.convention, device
        )

    def _name_members(self) -> dict[str, nn.Module | Tensor]:
        """Gives each member a path that is neither another's nor inside one. Layers choose first."""

        def precedence(node: fx.Node) -> tuple[bool, int]:
            is_layer = isinstance(self._modules.get(node), IntegerLayer | FloatLayer)
            return not is_layer, -str(node.target).count(".")

        nodes = [node for node in self.graph.nodes if node.op in _NAMED]
        members: dict[str, nn.Module | Tensor] = {}
        paths = Names()
        copied: dict[str, str] = {}  # from a path in the prepared model
        for node in sorted((node for node in nodes if not node.target.startswith(ANCHOR)), key=precedence):
            wanted = node.target
            if node not in self._modules and wanted in copied:
                node.target = copied[wanted]
                continue
            is_inside = any(ancestor in members for ancestor in _ancestors(wanted))
            node.target = paths.claim(wanted.replace(".", "_") if is_inside else wanted)
            paths.taken.update(_ancestors(node.target))
            if node in self._modules:
                members[node.target] = self._modules[node]
            else:
                members[node.target] = copy.deepcopy(fetch(self._prepared, wanted))
                copied[wanted] = node.target
        return members
