"""Chains of ops to quantize at the edges: how they are written and matched, and the built-in ones."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any, ClassVar

import torch
from torch import fx

from qk.quantization._graph import ops
from qk.quantization._graph.annotation import (
    annotate_inputs_except,
    annotate_output,
    is_any_annotated,
    mark_nodes_as_annotated,
)
from qk.quantization._names import suggestion
from qk.quantization.config import ModuleQuantizerConfig
from qk.quantization.spec._registry import Registry

_Op = str | Callable[..., Any]
_Annotator = Callable[[list[fx.Node], ModuleQuantizerConfig, Collection[fx.Node]], object]


class OpsListPattern:
    """A chain of ops, each the only reader of the one before it.

    Args:
        pattern: Functions or names, such as `torch.div`, `operator.truediv` or "div". Each stands for all
            the spellings of its op, in place or not.
    """

    def __init__(self, pattern: Iterable[_Op]) -> None:
        if isinstance(pattern, str) or not isinstance(pattern, Iterable):
            raise ValueError(f"a pattern is a list of ops, not {pattern!r}")
        self.pattern = [_op_name(op) for op in pattern]
        if not self.pattern:
            raise ValueError("a pattern needs at least one op")

    def __repr__(self) -> str:
        return f"OpsListPattern({self.pattern})"


def _op_name(op: _Op) -> str:
    function: Any = getattr(op, "overloadpacket", op)
    if isinstance(op, type | torch.nn.Module) or not (isinstance(op, str) or hasattr(function, "__name__")):
        raise ValueError(f"an op in a pattern is a function or a name, such as torch.relu, not {op!r}")
    name = ops.canonical(op if isinstance(op, str) else function.__name__)
    if not hasattr(torch.ops.aten, name):
        known = {each.rpartition(":")[2].partition(".")[0] for each in torch._C._dispatch_get_all_op_names()}
        if name not in known:
            raise ValueError(f"torch has no op called {name!r}{suggestion(name, sorted(known))}")
    return name


def get_all_patterns_from_base_ops(base_ops: Iterable[_Op], use_act: bool = False) -> list[OpsListPattern]:
    """A pattern of each op alone and, with `use_act`, one of it followed by each activation."""
    endings = [[], *([activation] for activation in ops.ACTIVATIONS if use_act)]
    names = sorted(set(OpsListPattern(base_ops).pattern))
    return [OpsListPattern([name, *ending]) for name in names for ending in endings]


class BaseAnnotationPattern:
    """Patterns, and what to quantize where they match. Only `generate_patterns` must be overridden."""

    @classmethod
    def generate_patterns(cls) -> list[OpsListPattern]:
        raise NotImplementedError(f"{cls.__name__} must define the classmethod generate_patterns")

    @classmethod
    def match_single_pattern(cls, model: fx.GraphModule, pattern: OpsListPattern) -> list[list[fx.Node]]:
        """Each match in `model.graph`, as its nodes in order."""
        if not isinstance(pattern, OpsListPattern):
            raise ValueError(f"{cls.__name__}.generate_patterns must give OpsListPatterns, not {pattern!r}")
        first, *rest = pattern.pattern
        chains = [[node] for node in model.graph.nodes if ops.matches(node, first)]
        for name in rest:
            chains = [
                [*chain, readers[0]]
                for chain in chains
                if len(readers := ops.readers_of(chain[-1])) == 1 and ops.matches(readers[0], name)
            ]
        return chains

    @classmethod
    def get_annotator_func(cls) -> _Annotator:
        """A function of `(match, quantization_config, shared_observer_nodes)`, called for each match.

        The longest matches come first. The last argument holds the nodes that keep their input's range.
        """
        return _annotate_edges


def _annotate_edges(
    match: list[fx.Node],
    quantization_config: ModuleQuantizerConfig,
    shared_observer_nodes: Collection[fx.Node],
) -> None:
    if not is_any_annotated(match):
        for node in match:
            annotate_inputs_except(node, quantization_config, inner=match)
        annotate_output(match[-1], quantization_config)
        mark_nodes_as_annotated(match)


class NAryActPattern(BaseAnnotationPattern):
    """An op of any number of inputs, which an activation may follow: see `get_all_patterns_from_base_ops`."""


class AnnotationPatternRegistry(Registry):
    """`prepare` uses the patterns that are registered when it is called."""

    REGISTRY: ClassVar[dict[str, type[BaseAnnotationPattern]]] = {}

    @classmethod
    def _check_subclass(cls, plugin: object) -> None:
        if not (isinstance(plugin, type) and issubclass(plugin, BaseAnnotationPattern)):
            raise ValueError(f"expected a subclass of BaseAnnotationPattern, not {plugin!r}")


class _LayerPattern(BaseAnnotationPattern):
    """A weighted op, then a batch norm that folds into it, then an activation. The last two are optional."""

    layers: ClassVar[Collection[str]]

    @classmethod
    def generate_patterns(cls) -> list[OpsListPattern]:
        plain = get_all_patterns_from_base_ops(cls.layers, use_act=True)
        return plain + [OpsListPattern([each.pattern[0], "batch_norm", *each.pattern[1:]]) for each in plain]

    @classmethod
    def match_single_pattern(cls, model: fx.GraphModule, pattern: OpsListPattern) -> list[list[fx.Node]]:
        matches = super().match_single_pattern(model, pattern)
        return [match for match in matches if not any(node.meta.get("why_unfoldable") for node in match)]


@AnnotationPatternRegistry.register("conv")
class _ConvPattern(_LayerPattern):
    layers = ops.CONVOLUTIONS | ops.TRANSPOSED_CONVOLUTIONS


@AnnotationPatternRegistry.register("linear")
class _LinearPattern(_LayerPattern):
    layers = ("linear",)


@AnnotationPatternRegistry.register("add")
class _AddPattern(NAryActPattern):
    @classmethod
    def generate_patterns(cls) -> list[OpsListPattern]:
        return get_all_patterns_from_base_ops(["add"], use_act=True)


@AnnotationPatternRegistry.register("mul")
class _MulPattern(NAryActPattern):
    @classmethod
    def generate_patterns(cls) -> list[OpsListPattern]:
        return get_all_patterns_from_base_ops(["mul"], use_act=True)
