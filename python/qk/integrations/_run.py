"""A Quantizer's `training_mode()`, for a trainer that has hooks in place of a `with` block."""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch.distributed as dist
from torch import nn

from qk.quantization import Quantizer


class TrainingRun:
    """Resuming needs nothing here: the step count is in the model's state, which the trainer loads."""

    def __init__(self, quantizer: Quantizer) -> None:
        if not isinstance(quantizer, Quantizer):
            raise TypeError(f"QATCallback takes a Quantizer, not {type(quantizer).__name__}")
        self._quantizer, self._group = quantizer, quantizer._group
        self._context: AbstractContextManager[None] | None = None

    def begin(self, model: nn.Module) -> None:
        self.end()  # not every trainer reports an exception
        quantizer = self._quantizer
        prepared = quantizer._prepared("training").placement.model
        if prepared not in model.modules():
            raise ValueError(
                "QATCallback: the trainer's model must be, or hold, the one that prepare() returned"
            )
        if self._group is None and dist.is_available() and dist.is_initialized():
            quantizer._group = dist.group.WORLD
        frozen = [module for module in prepared.modules() if prepared.training and not module.training]
        (context := quantizer.training_mode()).__enter__()
        self._context = context
        for module in frozen:
            module.training = False

    def step(self) -> None:
        self._quantizer._advance(self._quantizer._prepared("step"))

    def rest(self) -> None:
        """After `end`, a callback may have copied in an average, and with it the flags of training."""
        progress = self._quantizer._prepared("training")
        progress._buffer("qk_step").fill_(progress.count)
        progress.enter(progress.context)

    def end(self, error: BaseException | None = None) -> None:
        context, self._context = self._context, None
        if context is not None:
            try:
                context.__exit__(None if error is None else type(error), error, None)
            finally:
                self._quantizer._group = self._group
