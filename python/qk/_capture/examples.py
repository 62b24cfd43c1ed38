"""The inputs to export with, and what the export then assumed of their sizes."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor, nn
from torch.export import AdditionalInputs, Dim, ExportedProgram, ShapesCollection

from qk._capture.convention import Condition, ConstantInput, Convention, TensorInput, parameters_of
from qk._torch import SympyPrinter, describe_size, pytree, value_of_size


class Example(NamedTuple):
    inputs: tuple[Any, ...]
    dynamic_shapes: Any


def examples_to_try(model: nn.Module, inputs: tuple[Any, ...], dynamic_shapes: Any) -> list[Example]:
    """torch.export fixes every size that is 1, while a graph captured at 2 also runs at 1."""
    if isinstance(dynamic_shapes, ShapesCollection | AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, inputs)
    # Separate copies, or a tensor that is given twice would be taken for one input.
    inputs = pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), inputs)
    if dynamic_shapes is None:
        batches = _tensors_with_a_batch(inputs)
        guesses: list[list[Tensor]] = [[]]
        if batches and len(batches[0]) == 1:  # other inputs' first sizes may be 1 for other reasons
            guesses = [batches, batches[:1], []] if len(batches) > 1 else [batches, []]
        widened = [_widen(inputs, [(x, 0) for x in guess]) for guess in guesses]
        return [Example(each, _any_batch(model, each)) for each in widened]
    by_name = isinstance(dynamic_shapes, Mapping)
    tree = inspect.signature(model.forward).bind(*inputs).arguments if by_name else inputs
    return [Example(_widen(inputs, list(_dynamic_dimensions(tree, dynamic_shapes))), dynamic_shapes)]


def _tensors_with_a_batch(inputs: tuple[Any, ...]) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(inputs) if isinstance(x, Tensor) and x.dim() > 0]


def _any_batch(model: nn.Module, inputs: tuple[Any, ...]) -> Any:
    shapes = ShapesCollection()
    for x in _tensors_with_a_batch(inputs):
        if len(x) > 1:
            shapes[x] = {0: Dim.AUTO}
    return shapes.dynamic_shapes(model, inputs)


def _dynamic_dimensions(tree: Any, shapes: Any) -> Iterator[tuple[Tensor, int]]:
    """Passes over whatever does not fit the inputs, which torch.export reports well."""
    if not isinstance(shapes, Mapping | Sequence):
        return
    for key, shape in shapes.items() if isinstance(shapes, Mapping) else enumerate(shapes):
        if isinstance(tree, Tensor):
            if key in range(tree.dim()) and not isinstance(shape, int | None) and shape != Dim.STATIC:
                yield tree, key
        elif isinstance(tree, Mapping | Sequence) and key in (
            tree if isinstance(tree, Mapping) else range(len(tree))
        ):
            yield from _dynamic_dimensions(tree[key], shape)


def _widen(inputs: tuple[Any, ...], dimensions: list[tuple[Tensor, int]]) -> Any:
    def widen(x: Tensor) -> Tensor:
        for dim in [dim for tensor, dim in dimensions if tensor is x and x.shape[dim] == 1]:
            x = torch.cat([x, x], dim)
        return x

    return pytree.tree_map_only(Tensor, widen, inputs)


def convention_of(
    model: nn.Module, inputs: tuple[Any, ...], exported: ExportedProgram, branches: list[Any]
) -> Convention:
    parameters = parameters_of(model.forward)
    nothing: dict[Any, Any] = {inspect.Parameter.VAR_POSITIONAL: (), inspect.Parameter.VAR_KEYWORD: {}}
    given = inspect.signature(model.forward).bind(*inputs).arguments
    arguments = {p.name: given.get(p.name, nothing.get(p.kind, p.default)) for p in parameters}
    leaves, tree = pytree.tree_flatten_with_path(arguments)

    user_inputs = exported.graph_signature.user_inputs
    traced = [
        node.meta["val"] for node in exported.graph.find_nodes(op="placeholder") if node.name in user_inputs
    ]
    shapes = [value.shape for value in traced if isinstance(value, Tensor)]
    remaining = iter(shapes)
    expected: list[TensorInput | ConstantInput] = []
    for (argument, *path), value in leaves:
        name = argument.key + pytree.keystr(tuple(path))
        is_tensor = isinstance(value, Tensor)
        expected.append(
            TensorInput(name, fixed_sizes(next(remaining))) if is_tensor else ConstantInput(name, value)
        )
    names = [each.name for each in expected if isinstance(each, TensorInput)]
    conditions = _conditions(names, shapes, branches)
    return Convention(parameters, tree, expected, conditions, exported.call_spec.out_spec)


def fixed_sizes(shape: Sequence[Any]) -> tuple[int | None, ...]:
    """With None for each size that may vary."""
    return tuple(value_of_size(size) if isinstance(size, torch.SymInt) else size for size in shape)


def _conditions(names: list[str], shapes: list[Any], branches: list[Any]) -> list[Condition]:
    """Tracing records the questions that are asked about a symbolic size. `branches` are the model's own."""
    described = [
        (describe_size(size), index, dim)
        for index, shape in enumerate(shapes)
        for dim, size in enumerate(shape)
        if isinstance(size, torch.SymInt)
    ]
    if not described:
        return []
    symbolic = {size.symbol: (size.bounds, index, dim) for size, index, dim in described}
    facts = described[0][0].guards
    for symbol, (bounds, _, _) in symbolic.items():
        facts += [sympy.Ge(symbol, bounds.lower)] if bounds.lower > 2 else []
        facts += [sympy.Le(symbol, bounds.upper)] if bounds.upper.is_Integer else []

    # Tracing takes every size to be at least 2, and asks of many whether they are 1 only to choose strides.
    exact = {str(s): f"inputs[{i}].shape[{dim}]" for s, (_, i, dim) in symbolic.items()}
    as_traced = {symbol: f"max({size}, 2)" for symbol, size in exact.items()}
    sources = {fact: as_traced for fact in facts if not (isinstance(fact, sympy.Ne) and 1 in fact.args)}
    sources |= dict.fromkeys(branches, exact)
    texts = {str(s): f"{names[i]}.size({dim})" for s, (_, i, dim) in symbolic.items()}

    def spell(fact: Any, sizes: dict[str, str]) -> str:
        return re.sub(r"\w+", lambda word: sizes.get(word[0], word[0]), SympyPrinter().doprint(fact))

    return [
        Condition(spell(fact, sizes), spell(fact, texts))
        for fact, sizes in sources.items()
        if fact.free_symbols and fact.free_symbols <= symbolic.keys()
    ]
