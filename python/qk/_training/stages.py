"""The three parts of a quantizer: a range finder, a rule and a rounder.

The range finder gives a tensor's least and greatest values. The rule makes a scale and zero point of those,
and the rounder rounds to them. Where all three are the built-in ones, a call is one kernel. Stages hold no
state: each is handed the module.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qk._training.step import State, Step, observe, observe_range, qparams_of
from qk._training.tracing import is_traced

RangeFinder = Callable[[Any, Tensor, Step], tuple[Tensor, Tensor]]  # (module, x, step)
Rounder = Callable[[Any, Tensor, Step, Tensor, Tensor, Tensor], Tensor]  # those, scale, zero point, flag


@dataclass(frozen=True)
class Rule:
    """The kernel's rule: it moves the range as `step.update` says, and lays the format over it."""

    dynamic: bool = (
        False  # each input gets qparams of its own, whatever the observer's flag, and none is kept
    )

    @property
    def keeps_range(self) -> bool:
        return not self.dynamic

    def observe(self, module: Any, x: Tensor, step: Step, state: State) -> tuple[Tensor, Tensor]:
        """Updates the state from x unless `state.enabled` is off, and gives the scale and zero point."""
        observe(x, step, state)
        return state.scale, state.zero_point

    def update(self, module: Any, x: Tensor, low: Tensor, high: Tensor, step: Step, state: State) -> None:
        """The same, from what a range finder made of x."""
        observe_range(low, high, step, state)

    def qparams(self, module: Any, min_val: Tensor, max_val: Tensor) -> tuple[Tensor, Tensor]:
        """Those of a known range. It changes nothing."""
        return qparams_of(min_val, max_val, module._step.format, getattr(module._range_owner(), "eps", None))

    def merge(self, module: Any, min_val: Tensor, max_val: Tensor) -> None:
        """Takes on the range of all ranks."""
        owner, following = module._range_owner(), module._follows_range()
        owner.min_val.copy_(min_val)
        owner.max_val.copy_(max_val)
        module._refresh_qparams(following)


class FixedRule(Rule):
    """The scale and zero point stay as they are."""

    keeps_range = False

    def observe(self, module: Any, x: Tensor, step: Step, state: State) -> tuple[Tensor, Tensor]:
        return state.scale, state.zero_point


class Stages(NamedTuple):
    """None stands for the kernel's range finder, which the rule runs itself, and for the kernel's rounder."""

    range_finder: RangeFinder | None = None
    rule: Rule = Rule()
    rounder: Rounder | None = None

    @property
    def fused(self) -> bool:
        return self.range_finder is None and type(self.rule) is Rule and self.rounder is None

    def observe(self, module: nn.Module, x: Tensor, step: Step, state: State) -> tuple[Tensor, Tensor]:
        """Runs the first two stages, and gives the scale and zero point to round with."""
        if self.range_finder is None:
            return self.rule.observe(module, x, step, state)
        # No kernel can tell Python whether to run. So eager code reads the flag, and traced code runs the
        # stages and discards their results if it is off.
        if x.numel() and (state.enabled is None or is_traced() or state.enabled):
            saved = Snapshot(module) if is_traced() and state.enabled is not None else None
            with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
                x = step.activate(x)
                self.rule.update(module, x, *self.range_finder(module, x, step), step, state)
                if saved is not None and state.enabled is not None:
                    saved.restore(state.enabled.view(()) == 0)
        return state.scale, state.zero_point


class Snapshot:
    """The buffers of a module's descendants. They go by name, since a stage may assign new ones."""

    def __init__(self, module: nn.Module) -> None:
        self._saved: list[tuple[Any, str, Tensor]] = [
            (descendant._buffers, name, buffer.clone())
            for child in module.children()
            for descendant in child.modules()
            for name, buffer in descendant._buffers.items()
            if buffer is not None
        ]

    def restore(self, wanted: Tensor) -> None:
        for buffers, name, old in self._saved:
            buffers[name].copy_(torch.where(wanted, old, buffers[name]))
