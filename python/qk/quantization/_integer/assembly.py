"""Collects the integer model's graph and modules, and names them as closely after the user's as it can."""

from __future__ import annotations

import copy
import itertools
import re
from dataclasses import replace
from typing import Any

from torch import Tensor, fx, nn

from qk.quantization._graph.module import ANCHOR, PreparedGraph, attach, fetch
from qk.quantization._integer import autocast
from qk.quantization._integer.layers import FloatLayer, IntegerLayer
from qk.quantization._integer.model import IntegerModel
from qk.quantization._integer.probes import Finalized, Probe
from qk.quantization._placement import unused_name


def _ancestors(path: str) -> list[str]:
    return list(itertools.accumulate(path.split("."), "{}.{}".format))[:-1]


class Assembly:
    def __init__(self, prepared: PreparedGraph) -> None:
        self.graph = fx.Graph()
        self.probes: dict[fx.Node, Probe] = {}  # whose names and results are filled in at the end
        self.float_ops: dict[fx.Node, tuple[str, str]] = {}  # the name and the reason
        self._prepared = prepared
        self._modules: dict[fx.Node, nn.Module] = {}

    def call(self, name: str, module: nn.Module, *args: Any, **kwargs: Any) -> fx.Node:
        """Adds a call of a copy of the module, so that no two share a grid's buffers."""
        node = self.graph.call_module(re.sub(r"[^\w.]+", "_", name).strip("._") or "layer", args, kwargs)
        self._modules[node] = copy.deepcopy(module)
        return node

    def finish(self) -> Finalized:
        self.graph.eliminate_dead_code(
            lambda node: node.op not in ("call_module", "get_attr") and node.is_impure()
        )
        members = self._name_members()
        probes, float_ops = [], dict[str, str]()
        for node in self.graph.nodes:
            if node in self.probes:
                probes.append(replace(self.probes[node], name=node.target, result=node.target))
            if node in self.float_ops:
                name, reason = self.float_ops[node]
                float_ops[unused_name(node.target if node in self._modules else name, float_ops)] = reason

        autocast.rewrap(self.graph, [node for node in self.graph.nodes if node in self.float_ops])
        model = IntegerModel(self._prepared.convention, self.graph)
        for path, member in members.items():
            attach(model, path, member)
        setattr(model, ANCHOR, fetch(self._prepared, ANCHOR).clone())
        return Finalized(model.eval().requires_grad_(False), probes, float_ops)

    def _name_members(self) -> dict[str, nn.Module | Tensor]:
        """Gives each member a path that is neither another's nor inside one. Layers choose first."""

        def precedence(node: fx.Node) -> tuple[bool, int]:
            is_layer = isinstance(self._modules.get(node), IntegerLayer | FloatLayer)
            return not is_layer, -str(node.target).count(".")

        nodes = [node for node in self.graph.nodes if node.op in ("call_module", "get_attr")]
        members: dict[str, nn.Module | Tensor] = {}
        taken: set[str] = set()
        copied: dict[str, str] = {}  # from a path in the prepared model
        for node in sorted((node for node in nodes if not node.target.startswith(ANCHOR)), key=precedence):
            wanted = node.target
            if node not in self._modules and wanted in copied:
                node.target = copied[wanted]
                continue
            is_inside = any(ancestor in members for ancestor in _ancestors(wanted))
            node.target = unused_name(wanted.replace(".", "_") if is_inside else wanted, taken)
            taken.update([node.target, *_ancestors(node.target)])
            if node in self._modules:
                members[node.target] = self._modules[node]
            else:
                members[node.target] = copy.deepcopy(fetch(self._prepared, wanted))
                copied[wanted] = node.target
        return {node.target: members[node.target] for node in nodes if node.target in members}  # as they run
