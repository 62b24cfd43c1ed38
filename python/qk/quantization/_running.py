"""Running a model without leaving a trace on it, or on its inputs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qk._torch import pytree


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Afterwards each module is in the mode that it had, which `model.train(before)` would not ensure."""
    before = {module: module.training for module in model.modules()}
    try:
        model.train(training)
        yield
    finally:
        if model.training != before[model]:
            model.train(before[model])  # an override may have more to undo, such as a merged adapter
        for module, was_training in before.items():
            module.training = was_training


def copy_of(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A tensor that is given twice stays one tensor."""
    copies: dict[int, Tensor] = {}
    return tuple(pytree.tree_map_only(Tensor, lambda x: copies.setdefault(id(x), x.detach().clone()), inputs))


def run_example(model: nn.Module, inputs: tuple[Any, ...]) -> None:
    """In eval mode, and on copies, since a forward may write to its arguments."""
    trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}
    try:
        with in_mode(model, training=False), torch.no_grad():
            model(*copy_of(inputs))
    finally:
        for parameter, requires_grad in trainable.items():  # an override of train() may set it
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad = requires_grad
