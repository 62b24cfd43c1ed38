"""What an execution mode hands to the Quantizer: a model with quantizers in it, and where they are.

Module names are those of the user's model, with "" for the model itself.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Protocol

from torch import nn

if TYPE_CHECKING:
    from qk.quantization.config import QATSchedule
    from qk.quantization.spec import FakeQuantizeImplBase


@dataclass(frozen=True)
class Site:
    """One quantizer, listed once however many tensors share it."""

    name: str  # readable and unique, such as "layer1.conv.weight" or "layer1.conv.output"
    quantizer: FakeQuantizeImplBase  # a descendant of the prepared model
    owners: tuple[str, ...]  # the modules whose tensors it quantizes
    schedule: QATSchedule | None


class Freezable(Protocol):
    def freeze_statistics(self, frozen: bool) -> None:
        """While frozen, normalizes with the running statistics and leaves them alone, even in train mode."""


@dataclass(frozen=True)
class FoldedNorm:
    """A batch norm that is folded into the weight before it."""

    name: str
    layer: Freezable
    schedule: QATSchedule | None


@dataclass
class Placement:
    model: nn.Module
    sites: list[Site] = field(default_factory=list)  # in the order in which they run
    norms: list[FoldedNorm] = field(default_factory=list)
    left_float: dict[str, str] = field(default_factory=dict)  # from a layer's name to the reason

    def install(self) -> None:
        """Makes any changes to the user's own model. It comes once nothing in `prepare` can fail."""


def joined(*parts: str) -> str:
    return ".".join(filter(None, parts))


def is_within(name: str, ancestor: str) -> bool:
    return not ancestor or f"{name}.".startswith(f"{ancestor}.")


def unused_name(stem: str, taken: Container[str]) -> str:
    """The stem, or else the first of "stem_1", "stem_2" and so on that is free."""
    return next(name for n in count() if (name := f"{stem}_{n}" if n else stem) not in taken)
