"""Code that depends on `self.training`, found by comparing the captures of different modes.

Edits are planned on the eval graph, which is the one that is deployed, and carried over to the same ops
in the others. Where only an argument differs, as in `F.dropout(x, p, self.training)`, it is chosen at run
time by the mode of the module around it. Where the ops differ, each capture is a program of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx

from qk._capture.aten import LAYERS, arguments_of, name_of, operands_of
from qk._capture.export import Capture
from qk._torch import OpOverload

Twins = dict[fx.Node, fx.Node]  # from a node of the eval graph to the same op in another


class Switch(NamedTuple):
    module: str
    in_training: Any
    in_eval: Any


def by_mode(training: bool, in_training: Any, in_eval: Any) -> Any:
    return in_training if training else in_eval


@dataclass
class Modes:
    captures: list[Capture]  # eval mode first
    twins: list[Twins]  # for each capture
    switches: dict[fx.Node, dict[str, Switch]]  # by the eval graph's node, then by its argument's name
    watched: tuple[str, ...]  # the modules whose modes choose the capture; none if any will do


def compare_modes(captures: list[Capture], custom_modules: list[str]) -> Modes:
    """`custom_modules` are those whose code is not torch's."""
    deployed = captures[0]
    twins = [_find_twins(deployed.graph, each.graph) for each in captures]
    switches = {node: found for node in deployed.graph.nodes if (found := _switches(node, captures, twins))}

    watched: set[str] = set()
    for other, pairs in zip(captures[1:], twins[1:], strict=True):
        paired = {*pairs, *pairs.values()}
        for node in (*deployed.graph.nodes, *other.graph.nodes):
            if node not in paired and node.op != "get_attr" and "norm" not in node.meta:
                watched.update(node.meta["scopes"])
        for node, twin in pairs.items():
            if _differing_literals(node, twin) - switches.get(node, {}).keys():
                watched.update(node.meta["scopes"])
            for ours, theirs in zip(operands_of(node), operands_of(twin), strict=True):
                if pairs.get(ours) is not theirs and (
                    {ours, theirs} <= paired or ours.op == theirs.op == "get_attr"
                ):
                    watched.update(
                        ["", *custom_modules]
                    )  # some code chose a tensor, and left no op to show where
        if other.convention != deployed.convention:
            watched.add("")
    return Modes(captures, twins, switches, tuple(sorted(watched)))


def _find_twins(ours: fx.Graph, theirs: fx.Graph) -> Twins:
    """Pairs the ops of the same line of code, then those of the same module, where their counts agree."""

    def by_module(node: fx.Node) -> Hashable:
        # A layer's options are fixed when it is built.
        options = repr(_literals(node)) if name_of(node) in LAYERS else None
        return node.op, node.target, node.meta["scopes"], len(operands_of(node)), options

    def unpaired(graph: fx.Graph, paired: set[fx.Node], key: Callable[[fx.Node], Hashable]) -> Any:
        groups = defaultdict(list)
        for node in graph.nodes:
            if node not in paired:
                groups[key(node)].append(node)
        return groups

    twins: Twins = {}
    for key in (lambda node: (by_module(node), node.meta["source"]), by_module):
        candidates = unpaired(theirs, set(twins.values()), key)
        for group, nodes in unpaired(ours, set(twins), key).items():
            if len(nodes) == len(candidates[group]):
                twins.update(zip(nodes, candidates[group], strict=True))
    return twins


def _literals(node: fx.Node) -> dict[str, Any]:
    """Its arguments, with every node among them blanked out."""
    arguments = arguments_of(node) if isinstance(node.target, OpOverload) else {"*": (node.args, node.kwargs)}
    return {**fx.node.map_arg(arguments, lambda _: "node"), "contexts": node.meta["contexts"]}


def _differing_literals(node: fx.Node, twin: fx.Node) -> set[str]:
    theirs = _literals(twin)
    return {name for name, value in _literals(node).items() if repr(value) != repr(theirs[name])}


def _switches(node: fx.Node, captures: list[Capture], twins: list[Twins]) -> dict[str, Switch]:
    versions = [
        (each.flags, pairs[node]) for each, pairs in zip(captures, twins, strict=True) if node in pairs
    ]

    def explanations(name: str) -> Iterator[Switch]:
        values = [(flags, _literals(twin)[name]) for flags, twin in versions]
        if all(isinstance(value, int | float | None) for _, value in values):
            for module in reversed(node.meta["scopes"]):
                by_mode = {flags[module]: value for flags, value in values}
                if len(by_mode) == 2 and all(by_mode[flags[module]] == value for flags, value in values):
                    yield Switch(module, by_mode[True], by_mode[False])

    names = {name for _, twin in versions[1:] for name in _differing_literals(node, twin)}
    return {name: switch for name in sorted(names) if (switch := next(explanations(name), None))}
