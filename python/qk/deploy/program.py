"""The integer model as a list of calls, in the order in which they run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qk._capture.convention import Convention


@dataclass(frozen=True)
class Reference:
    """Stands, among an instruction's arguments, for an input, a constant or an earlier result."""

    name: str

    def __repr__(self) -> str:
        return self.name


class Probe(NamedTuple):
    """The module of the prepared model that should give the same tensor as an op."""

    description: str  # of the op, for `compare`'s table
    path: str  # of a quantizer, or of a layer whose output has none
    call: int | None = None  # which of its calls; None pairs them all, in order


@dataclass(frozen=True, repr=False)
class Instruction:
    """`name = op(*args, **kwargs)`.

    The op is a module, which `simulate` keeps under that name, or else a torch op, whose name starts with %.
    """

    name: str
    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    _autocast: tuple[Any, ...] = ()  # the blocks that the user's code had around an op that stays float
    _probe: Probe | None = None

    def __repr__(self) -> str:
        op = (
            type(self.op).__name__
            if isinstance(self.op, nn.Module)
            else getattr(self.op, "__name__", self.op)
        )
        arguments = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        return f"{self.name} = {op}({', '.join(arguments)})"


@dataclass(frozen=True, repr=False)
class IntegerProgram:
    inputs: list[str]  # the forward's tensors, flattened
    constants: dict[str, Tensor]  # those that torch ops read
    instructions: list[Instruction]
    outputs: tuple[Any, ...]
    float_ops: dict[str, str]  # from each op that does not run in integers to the reason
    _convention: Convention
    _device: torch.device

    def __repr__(self) -> str:
        return "\n".join([*map(repr, self.instructions), f"return {', '.join(map(repr, self.outputs))}"])
