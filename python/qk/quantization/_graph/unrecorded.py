"""What a forward does that torch.export runs, and keeps no record of."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import torch


@dataclass
class Unrecorded:
    # What its branches found of the sizes, as sympy expressions. Export answers as if none could be 0 or 1.
    size_facts: list[Any] = field(default_factory=list)
    hooks_a_gradient: bool = False
    hooks_saved_tensors: bool = False  # as checkpoint() does


@contextmanager
def watching() -> Iterator[Unrecorded]:
    seen = Unrecorded()

    def on_branch(question: Any, answer: bool, caller: str) -> None:
        if caller.partition(".")[0] not in ("torch", "qk"):  # torch asks in order to choose strides
            seen.size_facts.append(question.node.expr if answer else ~question.node.expr)

    with (
        _spy(torch.SymBool, "__bool__", on_branch),
        _spy(torch.Tensor, "register_hook", lambda *_: setattr(seen, "hooks_a_gradient", True)),
        _spy(
            torch.autograd.graph.saved_tensors_hooks,
            "__enter__",
            lambda *_: setattr(seen, "hooks_saved_tensors", True),
        ),
    ):
        yield seen


@contextmanager
def _spy(owner: type, name: str, report: Callable[[Any, Any, str], None]) -> Iterator[None]:
    """Reports each call of a method in this thread: the object, the result, and the caller's module."""
    method, thread = getattr(owner, name), threading.get_ident()

    @wraps(method)
    def spy(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        if threading.get_ident() == thread:
            report(self, result, sys._getframe(1).f_globals.get("__name__", ""))
        return result

    setattr(owner, name, spy)
    try:
        yield
    finally:
        setattr(owner, name, method)
