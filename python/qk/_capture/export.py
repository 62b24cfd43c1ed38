"""Exporting a model in each of its modes, and refusing what the export would get wrong."""

from __future__ import annotations

import ast
import keyword
import math
import pickle
import random
import sys
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from qk._capture.convention import Convention, TensorInput
from qk._capture.errors import Uncapturable, refusing_on_error
from qk._capture.examples import Example, convention_of, examples_to_try
from qk._capture.flatten import Constants, flatten
from qk._capture.overrides import untouched
from qk._capture.tree import is_plain_norm
from qk._capture.unrecorded import HookWatcher
from qk._paths import joined
from qk._torch import branches_on_sizes, function_behind, pytree


@dataclass
class Capture:
    flags: dict[str, bool]  # each module's `training`
    graph: fx.Graph
    convention: Convention
    warnings: list[str]


def capture(
    model: nn.Module, inputs: tuple[Any, ...], dynamic_shapes: Any, constants: Constants
) -> list[Capture]:
    """The model in eval mode, then in every other mix of modes that it is likely to be run in."""
    with refusing_on_error("torch.export failed on the example inputs"):
        *preferred, last_resort = examples_to_try(model, inputs, dynamic_shapes)
    for example in preferred:
        try:
            captures = _capture_modes(model, example, constants)
        except Uncapturable:
            continue  # the model may work only at the example's own batch size
        if not fixed_batch(captures) and captures[0].convention.allows_sizes_of(inputs):
            return captures
    return _capture_modes(model, last_resort, constants)


def fixed_batch(captures: list[Capture]) -> int | None:
    """The first size of the first input, if the model's code allows no other."""
    for each in captures:
        shapes = [x.shape for x in each.convention.inputs if isinstance(x, TensorInput) and x.shape]
        if shapes and shapes[0][0] is not None:
            return shapes[0][0]
    return None


def _capture_modes(model: nn.Module, example: Example, constants: Constants) -> list[Capture]:
    def train_everything() -> None:  # even what an override of train() holds back
        model.train()
        for module in model.modules():
            module.training = True

    modules = dict(model.named_modules(remove_duplicate=False))
    captures: dict[tuple[bool, ...], Capture] = {}
    for set_modes in (model.eval, model.train, train_everything, lambda: None):
        with untouched(model):
            set_modes()
            flags = {name: module.training for name, module in modules.items()}
            # A batch norm is called as a module, so its mode is never in a graph.
            key = tuple(flags[name] for name in flags if not (name and is_plain_norm(modules[name])))
            if key in captures:
                continue
            exported, branches, notes = _export(model, example)
        graph = flatten(exported, model, constants)
        _expect_writable_names(graph)
        convention = convention_of(model, example.inputs, exported, branches)
        captures[key] = Capture(flags, graph, convention, notes)
    return list(captures.values())


def _as_python_reads(name: str) -> object:
    """torch.fx writes an identifier after a dot, and any other name between double quotes."""
    if name.isidentifier():
        return None if keyword.iskeyword(name) else unicodedata.normalize("NFKC", name)
    with suppress(SyntaxError, TypeError, ValueError):
        return ast.literal_eval(f'"{name}"')
    return None


def _expect_writable_names(graph: fx.Graph) -> None:
    for node in graph.nodes:
        path = node.target if node.op == "get_attr" else node.meta.get("norm", "")
        for name in path.split("."):
            if _as_python_reads(name) != name:
                raise Uncapturable(
                    f"torch.fx cannot write the name {name!r}, in {path!r}, as Python code. Rename it"
                )


def _export(model: nn.Module, example: Example) -> tuple[torch.export.ExportedProgram, list[Any], list[str]]:
    """The program, what its branches found of the sizes, and warnings."""
    problems: list[str] = []
    for name, module in model.named_modules():
        if name and is_plain_norm(module):
            module.forward = partial(_one_batch_norm, module, name, module.training, problems)
    generators, numbers = _host_generators(), _numbers(model)
    changed: list[str] = []
    watcher = HookWatcher()

    def inspect_forward(_: nn.Module, __: Any, output: Any) -> None:  # before export undoes what it did
        problems.extend(_custom_gradients(output))
        changed.extend(name for name, value in _numbers(model).items() if value != numbers.get(name, value))

    with (
        model.register_forward_hook(inspect_forward),
        refusing_on_error(f"torch.export failed in {'train' if model.training else 'eval'} mode"),
        torch.enable_grad(),  # or the model's own no_grad() blocks would not show
        # The caller's autocast would be recorded as the model's own dtypes.
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        warnings.catch_warnings(),
        branches_on_sizes() as branches,
        watcher,
    ):
        warnings.filterwarnings("ignore", r"The tensor attributes? \S*_flat_weights")  # any RNN's cache
        exported = torch.export.export(
            model, example.inputs, dynamic_shapes=example.dynamic_shapes, strict=False
        )
    if _host_generators() != generators:
        problems.append("it draws from Python's or NumPy's random numbers, and one draw would be baked in")
    if watcher.hooks_a_gradient:
        problems.append("its forward calls register_hook on a tensor, and that hook would be lost")
    if problems:
        raise Uncapturable(problems[0])
    notes = []
    if changed:
        notes.append(
            f"the forward changes {', '.join(changed)}, but graph mode keeps the present value of a Python "
            "number. If it matters, make it a buffer, or use execution_mode='eager'"
        )
    if watcher.hooks_saved_tensors:
        notes.append(
            "graph mode drops checkpoint() and saved-tensor hooks inside the forward, so training will take "
            "more memory. execution_mode='eager' keeps them"
        )
    return exported, branches, notes


def _one_batch_norm(norm: Any, name: str, training: bool, problems: list[str], input: Tensor) -> Tensor:
    """Stands in for a batch norm's forward, so that it is one node, and the same in both modes."""
    if norm.training != training:
        problems.append(f"its forward changes the mode of {name}, which an override of train() could do")
    statistics = norm.running_mean, norm.running_var
    return torch.batch_norm(
        input, norm.weight, norm.bias, *statistics, statistics[0] is None, 0, norm.eps, False
    )


def _custom_gradients(output: Any) -> Iterator[str]:
    """torch.export keeps only the forward of an autograd.Function. Those behind an op are run again by it."""
    pending: list[Any] = [x.grad_fn for x in pytree.tree_leaves(output) if isinstance(x, Tensor)]
    seen = {None}
    while pending:
        if (step := pending.pop()) in seen:
            continue
        seen.add(step)
        pending += [before for before, _ in step.next_functions]
        function = function_behind(step)
        if function and not function.__module__.startswith(
            ("qk.", "torch._library.", "torch._higher_order_ops.")
        ):
            yield f"the backward of its autograd.Function {function.__name__} would be lost"


def _host_generators() -> bytes:
    numpy = sys.modules.get("numpy")  # asking for its generator loads it, as the export would otherwise do
    return pickle.dumps((random.getstate(), numpy and numpy.random.get_state()))


def _numbers(model: nn.Module) -> dict[str, float]:
    return {
        joined(path, name): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float) and not math.isnan(value)
    }
