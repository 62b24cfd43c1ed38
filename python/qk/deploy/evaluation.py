"""What `compare` and `sensitivity` share: reading batches, scoring outputs and showing progress."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from qk._torch import pytree

_QUIET_SECONDS = 2


def progress_bar(name: str, inputs: Any, passes: int, unit: str = "pass") -> tqdm[Any]:
    """For that many forward passes of each batch. A short run shows nothing."""
    count = 1 if isinstance(inputs, Tensor | tuple) else len(inputs) if isinstance(inputs, list) else None
    return tqdm(desc=name, total=count and count * passes, unit=unit, delay=_QUIET_SECONDS, leave=False)


def decibels(signal: float, noise: float) -> float:
    if not noise:
        return math.inf
    return 10 * (math.log10(signal) - math.log10(noise)) if signal else -math.inf


def predictions_in(output: Any) -> Tensor:
    """The best class in the first float tensor: along its last dimension, or an image's channels."""
    for scores in pytree.tree_leaves(output):
        if isinstance(scores, Tensor) and scores.is_floating_point() and scores.dim() >= 2:
            classes = 1 if scores.dim() >= 4 else -1
            return scores.argmax(classes) if scores.shape[classes] > 1 else torch.empty(0)
    return torch.empty(0)


def count_changed(predictions: Tensor, others: Tensor) -> int:
    return int((predictions != others).sum()) if predictions.shape == others.shape else predictions.numel()


def batches_of(inputs: Any) -> Iterator[tuple[Any, ...]]:
    if isinstance(inputs, Tensor | tuple):
        inputs = [inputs]
    elif not isinstance(inputs, Iterable) or isinstance(inputs, str | dict):
        raise TypeError(
            f"inputs is a {type(inputs).__name__}, but must be a tensor, a tuple, or batches of those"
        )
    for batch in inputs:
        if not isinstance(batch, Tensor | tuple):
            raise TypeError(
                f"a batch of inputs is a {type(batch).__name__}, but must be a tensor or a tuple of the "
                "model's arguments. From a loader with labels, pass (x for x, _ in loader)."
            )
        yield batch if isinstance(batch, tuple) else (batch,)
