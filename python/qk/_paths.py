"""Dotted names in a module tree, where "" is the root."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from torch import nn


def joined(*parts: str) -> str:
    return ".".join(filter(None, parts))


def is_within(name: str, ancestor: str) -> bool:
    return not ancestor or f"{name}.".startswith(f"{ancestor}.")


def fetch(root: nn.Module, path: Any) -> Any:
    """What a get_attr or call_module node names."""
    return attrgetter(path)(root)


class Names:
    """Hands out names, each once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self._tried: Counter[str] = Counter()

    def claim(self, stem: str) -> str:
        """The stem, or else the first of "stem_1", "stem_2" and so on that is free."""
        while (name := f"{stem}_{n}" if (n := self._tried[stem]) else stem) in self.taken:
            self._tried[stem] += 1
        self.taken.add(name)
        return name
