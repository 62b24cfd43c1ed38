"""Where a prepared model is in its schedule, and the flags that follow from that."""

from __future__ import annotations

from enum import IntEnum
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from qk.quantization._placement import Placement, Site
from qk.quantization.spec import FakeQuantizeImplBase

FORMAT_VERSION = 1

# Buffers of the prepared model.
_STEP, _CONTEXT, _FORMAT = "qk_step", "qk_context", "qk_format_version"
_ATTRIBUTE = "_qk_progress"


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
    if (schedule := site.schedule) is None:
        return True, True
    observes = count >= schedule.enable_observer and not _reached(count, schedule.disable_observer)
    return observes, count >= schedule.enable_fake_quant


class Progress:
    """It belongs to the model, so that a copy or a pickle of that can load a checkpoint too.

    The count is kept here as well as in its buffer, so that a step never reads from the device.
    """

    def __init__(self, placement: Placement) -> None:
        self.placement, self.count, self.context = placement, 0, Context.NONE
        schedules = [site.schedule for site in placement.sites] + [
            schedule for _, schedule in placement.folded
        ]
        self.has_schedule = any(schedules)
        model = placement.model
        device = next((tensor.device for tensor in chain(model.parameters(), model.buffers())), None)
        for name, value in {_FORMAT: FORMAT_VERSION, _STEP: 0, _CONTEXT: 0}.items():
            model.register_buffer(name, torch.tensor(value, device=device))
        self._hooks = [
            model.register_load_state_dict_pre_hook(self._check_checkpoint),
            model.register_load_state_dict_post_hook(self._resume),
        ]
        setattr(model, _ATTRIBUTE, self)
        self.enter(Context.NONE)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"context": Context.NONE}  # no `with` will ever end for the copy

    def detach(self) -> None:
        """For a copy of a prepared model that will not be trained."""
        for hook in self._hooks:
            hook.remove()
        for name in (_ATTRIBUTE, _FORMAT, _STEP, _CONTEXT):
            delattr(self.placement.model, name)

    def enter(self, context: Context) -> None:
        self.context = context
        self._buffer(_CONTEXT).fill_(context.value)
        self._switch(self.placement.sites)

    def advance(self) -> None:
        before = {site: flags_of(site, self.context, self.count) for site in self.placement.sites}
        self.count += 1
        self._buffer(_STEP).fill_(self.count)
        self._switch([site for site in before if flags_of(site, self.context, self.count) != before[site]])

    def _switch(self, sites: list[Site]) -> None:
        for site in sites:
            observes, rounds = flags_of(site, self.context, self.count)
            site.quantizer.enable_observer(observes)
            site.quantizer.enable_fake_quant(rounds)
        for layer, schedule in self.placement.folded:
            layer.frozen = _reached(self.count, schedule.freeze_batch_norm if schedule else None)

    def _buffer(self, name: str) -> Tensor:
        return self.placement.model.get_buffer(name)

    def _check_checkpoint(self, model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """Runs before anything is copied, so that a refused checkpoint changes nothing."""
        saved = {name: _as_count(prefix + name, state) for name in (_FORMAT, _STEP, _CONTEXT)}
        if saved[_FORMAT] not in (None, FORMAT_VERSION):
            raise RuntimeError(
                f"the checkpoint's {prefix}{_FORMAT} is {saved[_FORMAT]}, but this qk reads {FORMAT_VERSION}"
            )
        if saved[_CONTEXT] not in (None, *Context):
            raise RuntimeError(
                f"the checkpoint's {prefix}{_CONTEXT} is {saved[_CONTEXT]}, which is no context"
            )
        for name, module in model.named_modules():
            if isinstance(module, FakeQuantizeImplBase):
                module._check_saved_spec(state, f"{prefix}{name}.")

    def _resume(self, *_: Any) -> None:
        self.count = int(self._buffer(_STEP))
        # With no schedule, flags that were saved in the same context may have been set by hand.
        if self.has_schedule or int(self._buffer(_CONTEXT)) != self.context:
            self.enter(self.context)


def has_progress(model: nn.Module) -> bool:
    return any(_ATTRIBUTE in vars(module) for module in model.modules())


def _reached(count: int, start: int | None) -> bool:
    return start is not None and count >= start


def _as_count(key: str, state: dict[str, Any]) -> int | None:
    if key not in state:
        return None
    value = state[key]
    if not isinstance(value, Tensor) or value.numel() != 1 or not 0 <= value.item() == value.long().item():
        raise RuntimeError(f"the checkpoint's {key} is {value!r}, but must be a tensor of one whole number")
    return int(value)
