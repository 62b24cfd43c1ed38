"""Where a prepared model is in its schedule, and the flags that follow from that."""

from __future__ import annotations

from enum import IntEnum
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from qk._training import Rule
from qk.quantization._checkpoints import Loader
from qk.quantization._placement import Placement, Site
from qk.quantization._watch import Watch
from qk.quantization.config import QATSchedule
from qk.quantization.spec._coverage import DataRange

# Buffers of the prepared model.
_STEP, _CONTEXT, _FORMAT = "qk_step", "qk_context", "qk_format_version"
_ATTRIBUTE = "_qk_progress"
_ALWAYS = QATSchedule()


class Context(IntEnum):
    """The values are saved in checkpoints."""

    NONE = 0
    CALIBRATION = 1
    TRAINING = 2


def flags_of(site: Site, context: Context, count: int) -> tuple[bool, bool]:
    """The state table: whether the observer is on, and whether fake-quant is."""
    if context is Context.NONE:
        return False, True
    if context is Context.CALIBRATION:
        return True, site.quantizer.is_weight
    schedule = site.schedule or _ALWAYS
    stop = schedule.disable_observer
    if stop is None and site.quantizer._learns:
        stop = schedule.enable_fake_quant
    return count >= schedule.enable_observer and not _reached(
        count, stop
    ), count >= schedule.enable_fake_quant


class Progress:
    """It belongs to the model, so that a copy or a pickle of that can load a checkpoint too.

    The count is kept here as well as in its buffer, so that a step never reads from the device.
    """

    BUFFERS = _FORMAT, _STEP, _CONTEXT

    def __init__(self, placement: Placement) -> None:
        self.placement, self.count, self.context = placement, 0, Context.NONE
        self._saved_context = 0  # the latest checkpoint's, which may have come in an earlier shard
        schedules = [site.schedule for site in placement.sites] + [
            schedule for _, schedule in placement.folded
        ]
        self.has_schedule = any(schedules)
        model = placement.model
        device = next((tensor.device for tensor in chain(model.parameters(), model.buffers())), None)
        for name, value in self._counts().items():
            model.register_buffer(name, torch.tensor(value, device=device))
        self._written = None if self._buffer(_STEP).is_meta else placement.version
        self._loader, self.watch = Loader(self), Watch(self)
        self._hook = model.register_state_dict_pre_hook(partial(Progress.write_counts, self))
        setattr(model, _ATTRIBUTE, self)
        self.enter(Context.NONE)

    def __getstate__(self) -> dict[str, Any]:
        """No `with` will ever end for the copy."""
        return vars(self) | {"context": Context.NONE, "_trains": False}

    def detach(self) -> None:
        """For a copy of a prepared model that will not be trained."""
        for hook in (self._loader, self.watch, self._hook):
            hook.remove()
        for name in (_ATTRIBUTE, *self.BUFFERS):
            delattr(self.placement.model, name)

    def _counts(self) -> dict[str, int]:
        return {_FORMAT: self.placement.version, _STEP: self.count, _CONTEXT: self.context.value}

    def write_counts(self, *_: Any) -> None:
        """If the version has changed, or `to_empty` has left garbage in the buffers."""
        if self._written != self.placement.version and not self._buffer(_STEP).is_meta:
            self._written = self.placement.version
            for name, value in self._counts().items():
                self._buffer(name).fill_(value)

    @property
    def is_validating(self) -> bool:
        """Trainers validate by putting the model in eval mode, without leaving `training_mode()`."""
        return self._trains and not self.placement.model.training

    def enter(self, context: Context) -> None:
        self.write_counts()
        self.context = context
        self._trains = context is Context.TRAINING  # compiled code then need not tell the other two apart
        self._buffer(_CONTEXT).fill_(context.value)
        self._switch(self.placement.sites)
        for quantizer in (site.quantizer for site in self.placement.sites):
            quantizer._progress, stages = self, quantizer._stages
            # Any other stage may clip on purpose.
            follows_extremes = stages.range_finder is None and type(stages.rule) is Rule
            if context and follows_extremes and not (quantizer.is_weight or quantizer.is_dynamic):
                quantizer._data_range = DataRange(averages=context is Context.CALIBRATION)
            elif quantizer._data_range:
                quantizer._data_range.is_open = False

    def advance(self) -> None:
        before = {site: flags_of(site, self.context, self.count) for site in self.placement.sites}
        self.count += 1
        self._buffer(_STEP).fill_(self.count)
        self._switch([site for site in before if flags_of(site, self.context, self.count) != before[site]])

    def _switch(self, sites: list[Site]) -> None:
        for site in sites:
            observes, rounds = flags_of(site, self.context, self.count)
            site.quantizer.enable_observer(observes)
            site.quantizer._always_observes = self.context is Context.CALIBRATION
            site.quantizer.enable_fake_quant(rounds)
        self._freeze_norms()

    def _freeze_norms(self) -> None:
        for layer, schedule in self.placement.folded:
            layer.frozen = _reached(self.count, schedule.freeze_batch_norm if schedule else None)

    def _buffer(self, name: str) -> Tensor:
        return self.placement.model.get_buffer(name)

    def check_saved(self, state: dict[str, Any], prefix: str) -> int:
        """Gives its format version."""
        saved = {name: _as_count(prefix + name, state) for name in self.BUFFERS}
        if saved[_FORMAT] not in (None, 1, newest := self.placement.newest_version):
            raise RuntimeError(
                f"the checkpoint's {prefix}{_FORMAT} is {saved[_FORMAT]}, but for this model and config this "
                f"qk reads {'1 or 2' if newest > 1 else 1}"
            )
        if saved[_CONTEXT] not in (None, *Context):
            raise RuntimeError(
                f"the checkpoint's {prefix}{_CONTEXT} is {saved[_CONTEXT]}, which is no context"
            )
        if (context := saved[_CONTEXT]) is not None:
            self._saved_context = context
        return saved[_FORMAT] or self.placement.version

    def recount(self) -> None:
        self.count = int(self._buffer(_STEP))
        self._freeze_norms()

    def resume(self) -> None:
        """After a load. With no schedule, flags that were saved in this context may have been set by hand."""
        self.recount()
        is_revised = self._written != self.placement.version
        if self.has_schedule or is_revised or self._saved_context != self.context:
            self.enter(self.context)
        elif self.context is Context.NONE:
            for site in self.placement.sites:
                site.quantizer._always_observes = bool(site.quantizer.observer_enabled)


def progress_of(model: nn.Module) -> Progress | None:
    """That of a prepared model, or of one inside this."""
    return next((vars(each)[_ATTRIBUTE] for each in model.modules() if _ATTRIBUTE in vars(each)), None)


def _reached(count: int, start: int | None) -> bool:
    return start is not None and count >= start


def _as_count(key: str, state: dict[str, Any]) -> int | None:
    if key not in state:
        return None
    value = state[key]
    if not isinstance(value, Tensor) or value.numel() != 1 or not 0 <= value.item() == value.long().item():
        raise RuntimeError(f"the checkpoint's {key} is {value!r}, but must be a tensor of one whole number")
    return int(value)
