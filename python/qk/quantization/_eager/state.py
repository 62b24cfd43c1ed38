"""The names that a model has for each of its parameters and buffers."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from torch import nn

from qk.quantization._placement import is_within, joined


class Holder(NamedTuple):
    module: str
    attribute: str

    def __str__(self) -> str:
        return joined(*self)


def holders_by_id(model: nn.Module) -> dict[int, list[Holder]]:
    """A tied tensor has several."""
    holders = defaultdict(list)
    for name, module in model.named_modules():
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                holders[id(tensor)].append(Holder(name, attribute))
    return dict(holders)


def nearest(holders: list[Holder], module: str) -> Holder:
    """The name by which this module most likely reached the tensor."""
    return min(holders, key=lambda holder: (holder.module != module, not is_within(holder.module, module)))
