"""Checks a call and gives its results without running it: for tracing, and for meta tensors."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qk import _torch
from qk._ops.native import _C, LIBRARY
from qk._ops.plan import plan, view_of
from qk._ops.results import expect_out_like
from qk._ops.table import OPS, Op


class _SizeUnknown(Exception):
    """A size depends on data, so there is no example of it."""


def _example(value: Any) -> Any:
    """The value that a symbol has in the example being traced. Unlike int(), this adds no guard."""
    if isinstance(value, list | tuple):
        return [_example(item) for item in value]
    if not isinstance(value, torch.SymInt | torch.SymFloat):
        return value
    if (hint := _torch.hint_of(value)) is None:
        raise _SizeUnknown
    return hint


def _describe(tensor: Tensor) -> _C.View:
    return view_of(tensor, 0, _example(tensor.shape), _example(tensor.stride()))


def _fake(op: Op, *args: Any, **kwargs: Any) -> Any:
    arguments = op.bind(args, kwargs)
    with suppress(_SizeUnknown):  # the kernel checks when it runs
        plan(op, {name: _example(value) for name, value in arguments.items()}, _describe)
    return op.allocate(arguments)


def _fake_out(op: Op, out: Tensor, *args: Any, **kwargs: Any) -> None:
    expect_out_like(op.name, out, _fake(op, *args, **kwargs))


for _op in OPS.values():
    torch.library.register_fake(f"qk::{_op.name}", partial(_fake, _op), lib=LIBRARY)
    if _op.out_name:
        torch.library.register_fake(f"qk::{_op.out_name}", partial(_fake_out, _op), lib=LIBRARY)
