"""An fx graph as plain data, which pickles and copies, and as the Python function that runs it."""

from __future__ import annotations

import itertools
import linecache
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.node import map_aggregate

from qk._capture.aten import replace
from qk._torch import OpOverload

# A buffer that follows `.to(device)`, and so tells the ops that create tensors where to put them.
ANCHOR = "_qk_anchor"

_KEPT_META = ("module", "shape", "dtype", "mutated", "contexts")
_serial = itertools.count()


def define(name: str, source: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    """The function `name` of `source`, whose lines tracebacks and torch.compile can then look up."""
    file = f"<qk graph {next(_serial)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace = dict(namespace)
    exec(compile(source, file, "exec"), namespace)
    function: Callable[..., Any] = namespace[name]
    return function


@dataclass(frozen=True)
class _Result:
    of: str


@dataclass(frozen=True)
class _OpName:
    name: str  # such as "aten.add.Tensor"; the op itself does not pickle


class _Node(NamedTuple):
    op: str
    name: str
    call: Any  # (target, args, kwargs)
    meta: dict[str, Any]


def _to_data(value: Any) -> Any:
    if isinstance(value, fx.Node):
        return _Result(value.name)
    return _OpName(str(value)) if isinstance(value, OpOverload) else value


def within(
    contexts: Sequence[Sequence[Any]], device: torch.device, op: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Calls an op inside the no_grad and autocast blocks that the user's code had around it."""
    if not contexts:
        return op(*args, **kwargs)
    kind, first, *settings = contexts[0]
    with torch.set_grad_enabled(first) if kind == "grad" else torch.autocast(first or device.type, *settings):
        return within(contexts[1:], device, op, args, kwargs)


def _with_contexts(graph: fx.Graph) -> fx.Graph:
    for node in list(graph.nodes):
        if node.op != "get_attr" and (contexts := node.meta.get("contexts")):
            with graph.inserting_before(node):
                op: Any = graph.get_attr(node.target) if node.op == "call_module" else node.target
                device = graph.get_attr(f"{ANCHOR}.device")
                replace(
                    node, graph.call_function(within, (list(contexts), device, op, node.args, node.kwargs))
                )
    return graph


def _with_shared_scopes(graph: fx.Graph) -> fx.Graph:
    """Looks each module on a path up once, since nn.Module's attributes are slow."""
    scopes: dict[str, fx.Node] = {}

    def look_up(path: str) -> fx.Node:
        parent, _, name = path.rpartition(".")
        if parent:
            return graph.call_function(getattr, (scope(parent), name))
        return graph.create_node("get_attr", name, name="member")  # its own name may be "self"

    def scope(path: str) -> fx.Node:
        if path not in scopes:
            scopes[path] = look_up(path)
        return scopes[path]

    for node in list(graph.nodes):
        with graph.inserting_before(node):
            if node.op == "get_attr":
                replace(node, look_up(node.target))
            elif node.op == "call_module":
                parent, _, name = node.target.rpartition(".")
                if parent and name.isidentifier():
                    replace(node, graph.call_method(name, (scope(parent), *node.args), node.kwargs))
    return graph


class Program:
    """`run(module, *inputs)` runs the graph, with its attributes and submodules taken from `module`."""

    def __init__(self, graph: fx.Graph) -> None:
        steps = [
            _Node(
                node.op,
                node.name,
                map_aggregate((node.target, node.args, node.kwargs), _to_data),
                {key: node.meta[key] for key in _KEPT_META if key in node.meta},
            )
            for node in graph.nodes
        ]
        self.__setstate__(steps)

    def graph(self) -> fx.Graph:
        """A fresh copy, free to be edited."""
        graph = fx.Graph()
        nodes: dict[str, fx.Node] = {}

        def from_data(value: Any) -> Any:
            if isinstance(value, _Result):
                return nodes[value.of]
            return operator.attrgetter(value.name)(torch.ops) if isinstance(value, _OpName) else value

        for step in self._steps:
            target, args, kwargs = map_aggregate(step.call, from_data)
            nodes[step.name] = graph.create_node(step.op, target, args, kwargs, step.name)
            nodes[step.name].meta.update(step.meta)
        return graph

    def casts_to(self, dtype: torch.dtype) -> bool:
        """Whether any op has it for an argument."""
        arguments: list[Any] = []
        map_aggregate([(step.call, step.meta.get("contexts")) for step in self._steps], arguments.append)
        return any(argument is dtype for argument in arguments)

    def __getstate__(self) -> list[_Node]:
        return self._steps

    def __setstate__(self, steps: list[_Node]) -> None:
        self._steps = steps
        code = _with_shared_scopes(_with_contexts(self.graph())).python_code("self")
        self.run = define("forward", code.src, code.globals)

    def __deepcopy__(self, memo: dict[int, Any]) -> Program:
        return self  # it never changes
