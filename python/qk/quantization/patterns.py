"""The chains of ops that graph mode quantizes at the edges: the built-in ones, and how to add more."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any, ClassVar

import torch
from torch import fx

from qk import _torch
from qk._capture import aten
from qk._text import suggestion
from qk.quantization._graph.annotation import (
    annotate_inputs,
    annotate_inputs_except,
    annotate_output,
    is_any_annotated,
    mark_nodes_as_annotated,
)
from qk.quantization._graph.pt2e import (
    Q_ANNOTATION_KEY,
    QuantizationAnnotation,
    get_call_function_node_from_partition,
    get_input_qspec_map,
    get_output_qspec,
)
from qk.quantization.config import ModuleQuantizerConfig
from qk.quantization.spec._registry import Registry

__all__ = [
    "Q_ANNOTATION_KEY",
    "AnnotationPatternRegistry",
    "BaseAnnotationPattern",
    "NAryActPattern",
    "OpsListPattern",
    "QuantizationAnnotation",
    "annotate_inputs",
    "annotate_output",
    "get_all_patterns_from_base_ops",
    "get_call_function_node_from_partition",
    "get_function_or_string_set",
    "get_input_qspec_map",
    "get_output_qspec",
    "is_any_annotated",
    "mark_nodes_as_annotated",
    "match_pattern_with_sequential_partitions",
]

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
    name = aten.canonical(op if isinstance(op, str) else function.__name__)
    if not hasattr(torch.ops.aten, name):
        known = {each.rpartition(":")[2].partition(".")[0] for each in _torch.all_op_names()}
        if name not in known:
            raise ValueError(f"torch has no op called {name!r}{suggestion(name, sorted(known))}")
    return name


def get_function_or_string_set(functions: Iterable[_Op]) -> set[str]:
    """The names of these ops."""
    return set(OpsListPattern(functions).pattern)


def match_pattern_with_sequential_partitions(
    model: fx.GraphModule, pattern: OpsListPattern
) -> dict[fx.Node, tuple[fx.Node, ...]]:
    """The pattern's matches, by their first nodes."""
    return {match[0]: tuple(match) for match in BaseAnnotationPattern.match_single_pattern(model, pattern)}


def get_all_patterns_from_base_ops(base_ops: Iterable[_Op], use_act: bool = False) -> list[OpsListPattern]:
    """A pattern of each op alone and, with `use_act`, one of it followed by each activation."""
    endings = [[], *([activation] for activation in aten.ACTIVATIONS if use_act)]
    names = sorted(get_function_or_string_set(base_ops))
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
        chains = [[node] for node in model.graph.nodes if _matches(node, first)]
        for name in rest:
            chains = [
                [*chain, readers[0]]
                for chain in chains
                if len(readers := aten.readers_of(chain[-1])) == 1 and _matches(readers[0], name)
            ]
        return chains

    @classmethod
    def get_annotator_func(cls) -> _Annotator:
        """A function of `(match, quantization_config, shared_observer_nodes)`, called for each match.

        The longest matches come first. The last argument holds the nodes that keep their input's range.
        """
        return _annotate_edges


def can_match(node: fx.Node) -> bool:
    """Whether it can be an op of a pattern. Arithmetic on the weights alone is done before deployment."""
    return aten.is_float(node) and not node.meta["constant"] and not aten.is_in_place(node)


def _matches(node: fx.Node, name: str) -> bool:
    is_named = aten.name_of(node) == name or (name == "relu6" and aten.hardtanh_bounds(node) == (0, 6))
    return is_named and can_match(node)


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
    _BASE = BaseAnnotationPattern


class BuiltInPattern(NAryActPattern):
    """An op, then perhaps a batch norm that folds into it, then perhaps an activation."""

    ops: ClassVar[Collection[str]]

    @classmethod
    def generate_patterns(cls) -> list[OpsListPattern]:
        plain = get_all_patterns_from_base_ops(cls.ops, use_act=True)
        layers = [each.pattern for each in plain if each.pattern[0] in aten.LAYERS]
        return plain + [OpsListPattern([layer, "batch_norm", *rest]) for layer, *rest in layers]

    @classmethod
    def match_single_pattern(cls, model: fx.GraphModule, pattern: OpsListPattern) -> list[list[fx.Node]]:
        matches = super().match_single_pattern(model, pattern)
        return [match for match in matches if not any(node.meta.get("why_unfoldable") for node in match)]


for _key in ("conv", "linear", "add", "mul"):
    _ops = aten.LAYERS - {"linear"} if _key == "conv" else {_key}
    AnnotationPatternRegistry.register(_key)(type(f"{_key.title()}Pattern", (BuiltInPattern,), {"ops": _ops}))
