"""Modules that run a graph, and are otherwise ordinary."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, fx, nn

from qk._capture.convention import Convention, define_forward
from qk._capture.program import ANCHOR, Program
from qk._paths import fetch

_Self = TypeVar("_Self", bound="Scope")


class TrainOverrides(NamedTuple):
    """What an override of `train(mode)` does besides passing the mode on, by relative names."""

    training: dict[str, bool]
    requires_grad: dict[str, bool]


class Scope(nn.Module):
    """Stands where the user's model had a module, and holds what that held. Its code is in the graph."""

    def __init__(self) -> None:
        super().__init__()
        self._qk_overrides: dict[bool, TrainOverrides] = {}

    def train(self: _Self, mode: bool = True) -> _Self:
        super().train(mode)
        if overrides := self._qk_overrides.get(mode):
            for name, training in overrides.training.items():
                self.get_submodule(name).training = training
            for name, requires_grad in overrides.requires_grad.items():
                self.get_parameter(name).requires_grad = requires_grad
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("a part of a model prepared in graph mode cannot run alone: call the whole model")


class SequenceScope(Scope):
    """A Sequential or ModuleList, which can still be indexed."""

    def __getitem__(self, index: int) -> nn.Module:
        return self._items()[index]

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self._items())

    def __len__(self) -> int:
        return len(self._items())

    def _items(self) -> list[nn.Module]:
        return [fetch(self, name) for name in self._modules if not name.startswith("_qk_")]


def attach(root: nn.Module, path: str, value: nn.Module | Tensor, persistent: bool = True) -> None:
    """Puts a module, a parameter or a buffer at a dotted path, making the scopes on the way."""
    *parents, name = path.split(".")
    for parent in parents:
        if parent not in root._modules:
            root.add_module(parent, Scope().train(root.training))
        root = root.get_submodule(parent)
    if isinstance(value, nn.Module | nn.Parameter):
        setattr(root, name, value)
    else:
        root.register_buffer(name, value, persistent)


class GraphModel(Scope):
    """Runs a flat graph behind the signature of the user's forward."""

    def __init__(self, convention: Convention, graph: fx.Graph) -> None:
        super().__init__()
        self._qk_convention = convention
        self._qk_program = Program(graph)
        self._qk_context: Callable[[], AbstractContextManager[None]] = nullcontext  # around each run
        self.register_buffer(ANCHOR, torch.empty(0), persistent=False)
        self._bind_forward()

    @property
    def convention(self) -> Convention:
        return self._qk_convention

    def _bind_forward(self) -> None:
        # Code of its own also keeps models from using up each other's recompilations in torch.compile.
        forward = define_forward(self._qk_convention.parameters, "self._run({})")
        self.forward = MethodType(forward, self)  # type: ignore[method-assign]

    def _run(self, arguments: dict[str, Any]) -> Any:
        convention, program = self._choose_program()
        with self._qk_context():
            return convention.unflatten(program.run(self, *convention.flatten(arguments)))

    def _choose_program(self) -> tuple[Convention, Program]:
        return self._qk_convention, self._qk_program

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "forward"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._bind_forward()

    def _replicate_for_data_parallel(self) -> Any:
        replica = super()._replicate_for_data_parallel()
        replica.forward = MethodType(self.forward.__func__, replica)  # type: ignore[attr-defined]
        return replica


@dataclass(frozen=True)
class Variants:
    """The programs of a model, by the `training` flags of the modules on which the choice depends."""

    watched: tuple[str, ...]
    programs: list[tuple[list[bool], Convention, Program]]


class TrainableGraph(GraphModel):
    """Runs the program of the mode that it is in. `inference` is the graph that is deployed."""

    _qk_runtime: str | None = None  # whose ops the graph was simplified to

    def __init__(self, convention: Convention, inference: fx.Graph, variants: Variants) -> None:
        super().__init__(convention, inference)
        self._qk_variants = variants

    def _choose_program(self) -> tuple[Convention, Program]:
        watched = self._qk_variants.watched
        flags = [(fetch(self, name) if name else self).training for name in watched]
        for captured, convention, program in self._qk_variants.programs:
            if flags == captured:
                return convention, program
        modes = [
            f"{name or 'the model'} ({'train' if on else 'eval'})"
            for name, on in zip(watched, flags, strict=True)
        ]
        raise RuntimeError(
            f"the model's code depends on self.training, and was not captured in this mix of modes: "
            f"{', '.join(modes)}. Set the modes before prepare(), or use execution_mode='eager'."
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = {parameter.dtype for parameter in self.parameters()}
        super()._apply(fn, recurse)
        for dtype in before - {parameter.dtype for parameter in self.parameters()}:
            if any(program.casts_to(dtype) for *_, program in self._qk_variants.programs):
                warnings.warn(
                    f"the graph still makes tensors of {dtype}, even where the model's code took that from a "
                    "tensor, as in .to(x.dtype). If it did, convert the model before prepare()",
                    stacklevel=3,
                )
        return self

    def inference_graph(self) -> fx.Graph:
        """A fresh copy of the eval-mode graph, without what only training needs."""
        return self._qk_program.graph()

    def deployed(self) -> GraphModel:
        """A module that runs `inference_graph()` on this one's own submodules and tensors."""
        model = GraphModel(self.convention, self.inference_graph())
        model._modules, model._parameters, model._buffers = self._modules, self._parameters, self._buffers
        return model.eval()

    def training_graph(self) -> fx.Graph:
        """A fresh copy of train mode's, which comes second if it is not eval mode's too."""
        return self._qk_variants.programs[:2][-1][2].graph()


class TrainableSequence(TrainableGraph, SequenceScope):
    """The same, of a Sequential."""
