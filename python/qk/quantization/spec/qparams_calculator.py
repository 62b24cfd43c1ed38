"""The second stage of a quantizer: from a tensor's range to a scale and zero point.

The built-in calculators only choose the kernel's options. Their methods are there for plug-ins to build on.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from qk._formats import ELEMENT_TYPES, AffineFormat, first_that_holds
from qk._training import State, Step, qparams_of, unobserved_range
from qk._training.step import observe_range
from qk.quantization.spec._groups import returned_range
from qk.quantization.spec._registry import Registry
from qk.quantization.spec.granularity import QuantizationGranularity
from qk.quantization.spec.qscheme import QuantizationScheme
from qk.quantization.spec.range_calculator import RangeCalculatorBase

_RUNNING = ("running_min", "running_max")


class QParamsCalculatorBase(Registry, nn.Module):
    """Computes qparams from each tensor that is observed. A plug-in overrides `compute_qparams`.

    The arguments are the spec's, and become attributes.
    """

    REGISTRY: ClassVar[dict[str, Any]] = {}
    _NOT_CALLED: ClassVar = {"forward": "compute_qparams"}
    _UPDATE: ClassVar[str] = "latest"

    def __init__(
        self,
        dtype: torch.dtype,
        qscheme: QuantizationScheme,
        granularity: QuantizationGranularity,
        target_dtype: torch.dtype,
        quant_min: int,
        quant_max: int,
        range_calculator: RangeCalculatorBase,
        float_range: Sequence[float | None],
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.dtype, self.target_dtype = dtype, target_dtype
        self.qscheme, self.granularity = qscheme, granularity
        self.quant_min, self.quant_max, self.float_range = quant_min, quant_max, float_range
        self.range_calculator = range_calculator
        self._unclaimed = set(kwargs)
        midpoint = None if qscheme == QuantizationScheme.ASYMMETRIC else (quant_min + quant_max + 1) // 2
        element = first_that_holds(quant_min, quant_max, (dtype, target_dtype)) or ELEMENT_TYPES[torch.int32]
        format = AffineFormat(element, quant_min, quant_max, midpoint, *granularity._outline(), divide=True)
        self._step = Step(format, self._UPDATE, range_min=float_range[0], range_max=float_range[1])
        range_calculator._format = format

    def compute_qparams(self, tensor: Tensor, min_val: Tensor, max_val: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and zero point for this range, by the spec's scheme.

        The range holds 0, has the spec's `float_range` applied, and keeps the tensor's dimensions.
        """
        low, high = torch.broadcast_tensors(min_val, max_val)
        return qparams_of(low, high, self._step.format)

    def _find_range(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.range_calculator.generate_min_max(x)

    def _forget(self) -> None:
        """Clears what it keeps of earlier batches, besides the range."""


class StatelessQParamsCalculatorBase(QParamsCalculatorBase):
    """Computes qparams for every tensor, whatever the observer's flag, and keeps none."""


StatefulQParamsCalculatorBase = QParamsCalculatorBase


class RunningRangeMixin:
    """Keeps a range across batches. List it before the base class, and give `update_running_range`."""

    running_min: Tensor
    running_max: Tensor
    _buffers: Any

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if type(self).update_running_range is RunningRangeMixin.update_running_range:
            raise TypeError(f"{type(self).__name__} must define update_running_range")
        super().__init__(*args, **kwargs)
        # The quantizer keeps the range, and lends a copy of it for each call.
        for name, end in zip(_RUNNING, unobserved_range(()).values(), strict=True):
            self.register_buffer(name, end, persistent=False)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.mro()
        if QParamsCalculatorBase in order[: order.index(RunningRangeMixin)]:
            raise TypeError(f"{cls.__name__} must list RunningRangeMixin before QParamsCalculatorBase")

    def update_running_range(self, min_val: Tensor, max_val: Tensor) -> tuple[Tensor, Tensor]:
        """The new range, from this batch's and `running_min` and `running_max`. The first batch skips it."""
        raise NotImplementedError

    def compute_qparams(self, tensor: Tensor, min_val: Tensor, max_val: Tensor) -> tuple[Tensor, Tensor]:
        first = self.running_min > self.running_max
        if torch.compiler.is_compiling() or not first.all():
            self._hold(
                torch.where(first, min_val, self.running_min), torch.where(first, max_val, self.running_max)
            )
            updated = self.update_running_range(min_val, max_val)
            low, high = returned_range(updated, min_val.shape, min_val.device, self, "update_running_range")
            min_val, max_val = torch.where(first, min_val, low), torch.where(first, max_val, high)
        self._hold(min_val, max_val)
        return super().compute_qparams(tensor, min_val, max_val)  # type: ignore[misc,no-any-return]

    def _hold(self, min_val: Tensor, max_val: Tensor) -> None:
        """In place, since compiled code cannot always assign to a module."""
        for name, end in zip(_RUNNING, (min_val, max_val), strict=True):
            if self._buffers[name].shape != end.shape:
                with torch.inference_mode(False):
                    self._buffers[name] = torch.empty(end.shape, dtype=torch.float32, device=end.device)
            self._buffers[name].copy_(end)


@QParamsCalculatorBase.register("static")
class StaticQParamsCalculator(QParamsCalculatorBase):
    """The range of the latest tensor observed."""


@QParamsCalculatorBase.register("dynamic")
class DynamicQParamsCalculator(StatelessQParamsCalculatorBase):
    """The range of each tensor itself, also with the observer off."""


class _KernelRunningRange(RunningRangeMixin, QParamsCalculatorBase):
    def update_running_range(self, min_val: Tensor, max_val: Tensor) -> tuple[Tensor, Tensor]:
        state = State.around(self.running_min.clone(), self.running_max.clone())
        observe_range(min_val, max_val, self._step._replace(range_min=None, range_max=None), state)
        return state.min_val, state.max_val


@QParamsCalculatorBase.register("global_minmax")
class GlobalMinMaxQParamsCalculator(_KernelRunningRange):
    """The widest range so far."""

    _UPDATE = "extremes"


@QParamsCalculatorBase.register("moving_average")
class MovingAverageQParamsCalculator(_KernelRunningRange):
    """The first batch's range, then `c * new + (1 - c) * old`, where c is the `averaging_constant`."""

    _UPDATE = "blend"

    def __init__(self, *args: Any, averaging_constant: float = 0.01, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.averaging_constant = averaging_constant

    @property
    def averaging_constant(self) -> float:
        return self._step.averaging_constant

    @averaging_constant.setter
    def averaging_constant(self, value: float) -> None:
        if not 0 <= value <= 1:
            raise ValueError(f"averaging_constant is {value}, but must be in [0, 1]")
        self._step = self._step._replace(averaging_constant=float(value))
