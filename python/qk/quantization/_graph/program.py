"""An fx graph as plain data, which pickles and copies, and as the Python function that runs it."""

from __future__ import annotations

import itertools
import linecache
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.node import map_aggregate

_KEPT_META = ("module", "shape", "dtype", "mutated")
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
class _Op:
    name: str  # such as "aten.add.Tensor"; the op itself does not pickle


class _Step(NamedTuple):
    op: str
    name: str
    call: Any  # (target, args, kwargs)
    meta: dict[str, Any]


def _to_data(value: Any) -> Any:
    if isinstance(value, fx.Node):
        return _Result(value.name)
    return _Op(str(value)) if isinstance(value, OpOverload) else value


class Program:
    """`run(module, *inputs)` runs the graph, with its attributes and submodules taken from `module`."""

    def __init__(self, graph: fx.Graph) -> None:
        steps = [
            _Step(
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
            return operator.attrgetter(value.name)(torch.ops) if isinstance(value, _Op) else value

        for step in self._steps:
            target, args, kwargs = map_aggregate(step.call, from_data)
            nodes[step.name] = graph.create_node(step.op, target, args, kwargs, step.name)
            nodes[step.name].meta.update(step.meta)
        return graph

    def casts_to(self, dtype: torch.dtype) -> bool:
        """Whether any op has it for an argument."""
        arguments: list[Any] = []
        map_aggregate([step.call for step in self._steps], arguments.append)
        return any(argument is dtype for argument in arguments)

    def __getstate__(self) -> list[_Step]:
        return self._steps

    def __setstate__(self, steps: list[_Step]) -> None:
        self._steps = steps
        code = self.graph().python_code("self")
        self.run = define("forward", code.src, code.globals)

    def __deepcopy__(self, memo: dict[int, Any]) -> Program:
        return self  # it never changes
