"""Warns, once, of a training loop that the Quantizer has no part in."""

from __future__ import annotations

import warnings
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from qk._torch import version_of

if TYPE_CHECKING:
    from qk.quantization._progress import Progress

_WATCHED = 4  # parameters
_UPDATES = 2  # in a row, since one may be a load


class Watch:
    """A forward pre-hook. It tells training by the writes to the first parameters."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._writes, self._updates = progress, 0, -1
        # Formats have no state, and so need no context unless they have a schedule.
        self.is_on = progress.has_schedule or any(
            site.quantizer._stages.rule.keeps_range for site in progress.placement.sites
        )
        self._hook = progress.placement.model.register_forward_pre_hook(self)

    def remove(self) -> None:
        self._hook.remove()

    def writes(self) -> int:
        trained = (p for p in self._progress.placement.model.parameters() if p.requires_grad)
        return sum(version_of(p) for p in islice(trained, _WATCHED) if not p.is_inference())

    def __call__(self, model: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or self._progress.context or not self.is_on:
            return
        if not (model.training and torch.is_grad_enabled()):
            return
        before, self._writes = self._writes, self.writes()
        self._updates += before != self._writes
        if self._updates == _UPDATES and not any(
            site.quantizer._always_observes for site in self._progress.placement.sites
        ):
            self._warn(
                "the model is being trained outside quantizer.training_mode(), so its scales are frozen and "
                "no schedule applies. If that is meant, call quantizer.disable_observer() first"
            )

    def left_training(self, writes_before: int) -> None:
        progress, self._updates = self._progress, -1
        schedules = [site.schedule for site in progress.placement.sites if site.schedule]
        waits = any(count for schedule in schedules for count in dict(schedule).values())
        if self.is_on and waits and progress.count == 0 and self.writes() != writes_before:
            self._warn(
                "the model was trained, but quantizer.step() was never called, so its qat_schedule is still "
                "at step 0. Call step() after each batch, or after each epoch"
            )

    def _warn(self, message: str) -> None:
        self.is_on = False
        warnings.warn(message, stacklevel=3)
