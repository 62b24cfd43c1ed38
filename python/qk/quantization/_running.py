"""Running a model without leaving a trace on it, or on its inputs."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qk._torch import pytree
from qk._training.sharded import is_dtensor

_REPLACED = ("forward", "load_state_dict", "train", "training")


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


@contextmanager
def all_or_nothing(model: nn.Module) -> Iterator[None]:
    """If the block fails, even by Ctrl-C, this takes out whatever qk has put into the model."""
    hooks = [model._load_state_dict_pre_hooks, model._load_state_dict_post_hooks]
    tables: list[Any] = [table for m in model.modules() for table in (vars(m), m._modules, m._buffers)]
    saved = [(table, dict(table)) for table in (*hooks, *tables)]
    try:
        yield
    except BaseException:
        for table, before in saved:
            for key in filter(_may_be_ours, {*table, *before}):
                if key in before:
                    table[key] = before[key]
                else:
                    del table[key]
        raise


def _may_be_ours(key: str | int) -> bool:
    """A hook's key is a number. Other changes are the model's own, as when a lazy layer is initialized."""
    return isinstance(key, int) or key.startswith(("_qk", "qk_")) or key in _REPLACED


def by_position(model: nn.Module, given: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same arguments of the forward, with its defaults in any gaps. And those that must stay keywords."""
    parameters = inspect.signature(model.forward).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD}
    keywords = {name: value for name, value in given.items() if name in defaults}
    names = list(defaults)[: 1 + max(map(list(defaults).index, keywords), default=-1)]
    if missing := [
        name for name in names if name not in keywords and defaults[name] is inspect.Parameter.empty
    ]:
        raise TypeError(f"example_inputs lacks the forward's argument {missing[0]!r}")
    rest = {name: value for name, value in given.items() if name not in defaults}
    return tuple(keywords.get(name, defaults[name]) for name in names), rest


def copy_of(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A tensor that is given twice stays one tensor."""
    copies: dict[int, Tensor] = {}
    return tuple(pytree.tree_map_only(Tensor, lambda x: copies.setdefault(id(x), x.detach().clone()), inputs))


def is_sharded(model: nn.Module) -> bool:
    return bool(_fsdp_units(model)) or any(map(is_dtensor, model.parameters()))


def _fsdp_units(model: nn.Module) -> list[Any]:
    return [m for m in model.modules() if any(kind.__name__ == "FSDPModule" for kind in type(m).__mro__)]


def gathered_parameters(model: nn.Module) -> dict[int, Tensor]:
    """In a forward, FSDP puts a whole tensor in each parameter's place. From its id, to the parameter."""
    found: dict[int, Tensor] = {}
    for unit in _fsdp_units(model):
        unit.reshard()
        sharded = list(unit.parameters())
        unit.unshard()
        found |= {
            id(whole): own for whole, own in zip(unit.parameters(), sharded, strict=True) if whole is not own
        }
        unit.reshard()
    return found


def run_example(model: nn.Module, inputs: tuple[Any, ...], /, **keywords: Any) -> None:
    """In eval mode. Give it copies, since a forward may write to its arguments."""
    trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}
    try:
        with in_mode(model, training=False), torch.no_grad():
            model(*inputs, **keywords)
    finally:
        for unit in _fsdp_units(model):  # the outermost stays gathered until a backward pass
            unit.reshard()
        for parameter, requires_grad in trainable.items():  # an override of train() may set it
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad = requires_grad
