"""Trying out a model's modes, whatever its own `train()` does, and leaving no trace on it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from qk._capture.errors import Uncapturable
from qk._capture.module import TrainOverrides


def overrides_train(module: nn.Module) -> bool:
    return type(module).train is not nn.Module.train


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Undoes what train(), eval() and a traced forward do to the model."""
    attributes = [(module, dict(vars(module))) for module in model.modules()]
    trainable = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    # Some layers merge an adapter into their weight for eval mode, through `.data`, which leaves no mark.
    at_risk = {
        parameter: name
        for name, module in model.named_modules()
        if overrides_train(module)
        for parameter in module.parameters()
        if not (parameter.is_meta or nn.parameter.is_lazy(parameter))
    }
    values = {parameter: parameter.detach().clone() for parameter in at_risk}
    try:
        yield
    finally:
        for module, before in attributes:
            vars(module).clear()
            vars(module).update(before)
        for parameter, requires_grad in trainable:
            parameter.requires_grad = requires_grad
        changed = [p for p, value in values.items() if not torch.allclose(p, value, 0, 0, equal_nan=True)]
        for parameter in changed:
            parameter.data.copy_(values[parameter])
    if changed:
        raise Uncapturable(f"the train() of {at_risk[changed[0]] or 'the model'} changes its weights")


def overrides_of(module: nn.Module, mode: bool) -> TrainOverrides:
    """What `module.train(mode)` holds against the mode, such as a frozen batch norm and its parameters."""
    parameters = {name: p for name, p in module.named_parameters() if p.is_floating_point()}
    requires_grad: dict[str, bool] = {}
    with untouched(module):
        for start in (False, True):
            for parameter in parameters.values():
                parameter.requires_grad = start
            module.train(mode)
            requires_grad |= {name: not start for name, p in parameters.items() if p.requires_grad != start}
        return TrainOverrides(
            {name: not mode for name, m in module.named_modules() if m.training != mode}, requires_grad
        )
