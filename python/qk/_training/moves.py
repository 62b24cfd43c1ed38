"""Ops that only move or select values, and so can pass their inputs' recipes on to their result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qk._training.saving import Saver, current_saver

_DEEPEST = 4  # each link of a chain is run again for every later link that is saved


def _saver_of(tensors: Sequence[Tensor]) -> Saver | None:
    saver = None if torch.compiler.is_compiling() else current_saver()
    return saver if saver and all(0 < saver.depth_of(x) < _DEEPEST for x in tensors) else None


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    y, saver = torch.cat([*tensors], dim), _saver_of(tensors)
    return saver.note(y, lambda *parts: torch.cat(parts, dim), (*tensors,)) if saver else y


def max_pool2d(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not x.requires_grad or (saver := _saver_of([x])) is None:
        return torch.max_pool2d(x, *args, **kwargs)
    with saver.hooks_without_values(x):  # x's gradient needs only the indices
        y, indices = torch.ops.aten.max_pool2d_with_indices(x, *args, **kwargs)
    return saver.note(y, _pick, (x, indices))


def _pick(x: Tensor, indices: Tensor) -> Tensor:
    return x.flatten(-2).gather(-1, indices.flatten(-2)).view(indices.shape)


BY_NAME: dict[str, Callable[..., Any]] = {"cat": cat, "max_pool2d": max_pool2d}
