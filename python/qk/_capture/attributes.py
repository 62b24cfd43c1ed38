"""Giving a graph's module some of the attributes of the model that it was captured from."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import nn

from qk._capture.module import GraphModel


def share_attributes(model: nn.Module, graph: GraphModel, names: Iterable[str]) -> None:
    """A method is bound to the graph's module. A property keeps the value that it has now."""
    for name in names:
        if hasattr(type(graph), name) or name in vars(nn.Module()):
            raise ValueError(f"preserved_attributes cannot have {name!r}, which the new model needs itself")
        value = getattr(model, name)
        # A bound method would be pickled by its name, which the new module's class lacks.
        setattr(graph, name, partial(value.__func__, graph) if _is_method_of(model, value) else value)


def copy_attributes(source: nn.Module, target: nn.Module, names: Iterable[str]) -> None:
    """From one graph's module to another. What the other computes with under such a name stays."""
    memo: dict[int, Any] = {id(source): target}
    for name in names:
        if not hasattr(target, name):
            value = copy.deepcopy(getattr(source, name), memo)
            target.register_buffer(name, value) if name in source._buffers else setattr(target, name, value)


def _is_method_of(model: nn.Module, value: Any) -> bool:
    return getattr(value, "__self__", None) is model and hasattr(value, "__func__")
