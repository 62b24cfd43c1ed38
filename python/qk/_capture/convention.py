"""How the user's forward is called, and which calls the captured graph is right for."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from qk._capture.program import define
from qk._torch import pytree

_ADVICE = "Pass prepare() other example inputs or dynamic_shapes, or use execution_mode='eager'."
_LITERALS = (type(None), bool, int, float, str)


class _Omitted:
    """Stands for a default that is not a literal. The graph has its effect, if the example left it out."""


@dataclass(frozen=True)
class Argument:
    name: str
    kind: Any  # as in inspect.Parameter
    default: Any


def parameters_of(forward: Callable[..., Any]) -> list[Argument]:
    def kept(default: Any) -> Any:
        return default if type(default) in _LITERALS or default is inspect.Parameter.empty else _Omitted

    return [Argument(p.name, p.kind, kept(p.default)) for p in inspect.signature(forward).parameters.values()]


def define_forward(parameters: Sequence[Argument], body: str) -> Callable[..., Any]:
    """A method with the user's signature. In `body`, `{}` becomes a dict of its arguments by name."""
    this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    signature = inspect.Signature([this, *(inspect.Parameter(p.name, p.kind) for p in parameters)])
    arguments = "{" + ", ".join(f"{p.name!r}: {p.name}" for p in parameters) + "}"
    forward = define("forward", f"def forward{signature}:\n    return {body.format(arguments)}\n", {})
    optional = [p for p in parameters if p.default is not inspect.Parameter.empty]
    keyword_only = inspect.Parameter.KEYWORD_ONLY
    forward.__defaults__ = tuple(p.default for p in optional if p.kind != keyword_only)
    forward.__kwdefaults__ = {p.name: p.default for p in optional if p.kind == keyword_only}
    return forward


@dataclass(frozen=True)
class TensorInput:
    name: str
    shape: tuple[int | None, ...]  # None for a size that may vary

    def check(self, value: Any) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(f"{self.name} was a tensor in the example, but is a {type(value).__name__}")
        sizes = zip(self.shape, value.shape, strict=False)
        if value.dim() != len(self.shape) or any(
            fixed is not None and size != fixed for fixed, size in sizes
        ):
            shape = ", ".join("any" if size is None else str(size) for size in self.shape)
            expected = f"{self.name} of shape ({shape})"
            raise ValueError(f"the graph was captured for {expected}, not {tuple(value.shape)}. {_ADVICE}")


@dataclass(frozen=True)
class ConstantInput:
    name: str
    value: Any

    def check(self, value: Any) -> None:
        if isinstance(value, Tensor) or value != self.value:
            captured = "left out" if self.value is _Omitted else f"= {self.value!r}"
            raise ValueError(f"the graph was captured with {self.name} {captured}, and no other. {_ADVICE}")


@dataclass
class Condition:
    """Something that the captured code assumed of its inputs' sizes, such as `x.size(0) > 4`."""

    source: str  # in terms of `inputs`, a list of tensors
    text: str

    def __post_init__(self) -> None:
        code = f"import math, torch\ndef holds(inputs):\n    return {self.source}\n"
        self.holds = define("holds", code, {})

    def __reduce__(self) -> tuple[Any, ...]:
        return Condition, (self.source, self.text)


@dataclass(frozen=True)
class Convention:
    parameters: list[Argument]
    input_tree: pytree.TreeSpec
    inputs: list[TensorInput | ConstantInput]
    conditions: list[Condition]
    output_tree: pytree.TreeSpec

    def flatten(self, arguments: dict[str, Any]) -> list[Tensor]:
        """The graph's inputs. It could be silently wrong for a call that it was not captured for."""
        try:
            values = self.input_tree.flatten_up_to(arguments)
        except ValueError as error:
            raise ValueError(
                f"the arguments are not nested as the example's were: {error} {_ADVICE}"
            ) from None
        for expected, value in zip(self.inputs, values, strict=True):
            expected.check(value)
        tensors = [value for value in values if isinstance(value, Tensor)]
        for condition in self.conditions:
            if not condition.holds(tensors):
                raise ValueError(f"the graph was captured for inputs with {condition.text}. {_ADVICE}")
        return tensors

    def allows_sizes_of(self, inputs: Any) -> bool:
        tensors = [x for x in pytree.tree_leaves(inputs) if isinstance(x, Tensor)]
        return all(condition.holds(tensors) for condition in self.conditions)

    def unflatten(self, outputs: Sequence[Any]) -> Any:
        return pytree.tree_unflatten(list(outputs), self.output_tree)

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickling a TreeSpec itself goes through a class that torch has deprecated, and warns.
        trees = _tree_to_data(self.input_tree), _tree_to_data(self.output_tree)
        return _unpickle_convention, (self.parameters, self.inputs, self.conditions, *trees)

    def __deepcopy__(self, memo: dict[int, Any]) -> Convention:
        return self  # it never changes


def _tree_to_data(tree: pytree.TreeSpec) -> Any:
    return None if tree.is_leaf() else (tree.type, tree.context, [*map(_tree_to_data, tree.children())])


def _tree_from_data(data: Any) -> pytree.TreeSpec:
    if data is None:
        return pytree.tree_structure(0)
    kind, context, children = data
    return pytree.TreeSpec(kind, context, [*map(_tree_from_data, children)])


def _unpickle_convention(parameters: Any, inputs: Any, conditions: Any, *trees: Any) -> Convention:
    input_tree, output_tree = map(_tree_from_data, trees)
    return Convention(parameters, input_tree, inputs, conditions, output_tree)
