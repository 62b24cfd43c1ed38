"""How well a quantizer's range fits the data that it has been getting."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from qk._ops.cuda_graphs import is_being_captured
from qk._training import State, Step, observe
from qk._training.module import is_plain_call

if TYPE_CHECKING:
    from qk.quantization.spec.fake_quantize import FakeQuantizeImplBase

Interval = tuple[float, float]

_TOO_NARROW, _TOO_WIDE = 1.5, 2.0  # ratios of widths, beyond what one batch differs from the next
_PERIOD = 32


class DataRange:
    """The extremes of the data itself: in calibration their mean over all batches, and else a late batch's.

    Measuring reads the tensor again. So training measures calls 1, 2, 4, 8 and 16, and then every 32nd.
    """

    def __init__(self, averages: bool) -> None:
        self.averages, self._calls = averages, 0
        self.is_open = True  # until the context ends
        self._state: State | None = None

    def is_due(self) -> bool:
        """Counts a call, and says whether to measure it."""
        self._calls = calls = self._calls + 1
        return self.is_open and (self.averages or calls % _PERIOD == 0 or calls & (calls - 1) == 0)

    def note(self, x: Tensor, step: Step, relu: bool, clamp: Interval | None) -> None:
        if not (is_plain_call() and type(x) is Tensor and x.numel()) or is_being_captured(x):
            return
        shape, state = step.format.groups(x) or (1,), self._state
        if state is None or (state.min_val.shape, state.min_val.device) != (shape, x.device):
            with torch.inference_mode(False):
                self._state = state = State.unobserved(shape, x.device)
        if clamp is not None:
            step = step.clamped(*clamp)
        weight = 1 / self._calls if self.averages else 1
        observe(x, step._replace(update="blend", averaging_constant=weight, relu=relu and not clamp), state)

    def interval(self) -> Interval | None:
        return None if self._state is None else span(self._state.min_val, self._state.max_val)


def span(low: Tensor, high: Tensor) -> Interval | None:
    """From the least to the greatest end of all groups. None if none has been observed."""
    if low.is_meta or not (low < torch.inf).any():
        return None
    return float(low.min()), float(high.max())


def exceeds(data: Interval, grid: Interval, ratio: float = _TOO_NARROW) -> bool:
    return max(data[1], grid[1]) - min(data[0], grid[0]) > ratio * (grid[1] - grid[0])


def lag_of(quantizer: FakeQuantizeImplBase) -> str | None:
    """In words, how far a moving average still is from the data, if that is far."""
    data = quantizer._data_range and quantizer._data_range.interval()
    own = data and quantizer._step.update == "blend" and span(quantizer.min_val, quantizer.max_val)
    if data and own and (exceeds(data, own) or exceeds(own, data, _TOO_WIDE)):
        return f"{quantizer.name} has {as_text(own)} for data in {as_text(data)}"
    return None


def as_text(interval: Interval) -> str:
    return f"[{interval[0]:.4g}, {interval[1]:.4g}]"
