"""Calls of the native kernels skip torch's dispatcher, which takes several times as long as a small kernel.

A shortcut is a native function with an op's arguments. It runs the op's planner and kernel itself if the
tensors are plain, dense and need no gradient, and nothing is watching the ops. Any other call goes to its
fallback.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

from qk import _torch
from qk._ops.native import _C

_Function = TypeVar("_Function", bound=Callable[..., Any])


def shortcut(op: str, fallback: _Function, overwrites: bool = False) -> _Function:
    """For code that torch.compile does not read. One that `overwrites` may put the result in its input."""
    mark_changed = torch.autograd.graph.increment_version
    return cast(_Function, _C.shortcut(op, fallback, _torch.watchers, mark_changed, overwrites))


def traceable_shortcut(op: str, fallback: _Function) -> _Function:
    fast, is_compiling = shortcut(op, fallback), torch.compiler.is_compiling

    def call(*args: Any, **kwargs: Any) -> Any:
        return (fallback if is_compiling() else fast)(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=op)  # torch.compile counts recompilations by code object
    return cast(_Function, call)


def with_shortcut(function: _Function) -> _Function:
    """For a function that has an op's name, and does as the op does whenever it has the op's arguments."""
    return cast(_Function, wraps(function)(traceable_shortcut(function.__name__, function)))
