"""The four min/max observers, with the arguments, attributes and checkpoints of torch's."""

from __future__ import annotations

import math
import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from qk._buffers import ExactBuffers
from qk._dropin.constructor import WithArgs
from qk._dropin.settings import (
    PER_CHANNEL,
    PER_TENSOR,
    SYMMETRIC,
    check_simulable,
    integer_range,
    step_of,
    symmetric_zero_point,
)
from qk._training import State, observe, qparams_of, recompute, unobserved_range
from qk._training.hosts import host_name
from qk._training.state import RANGE, expect_floats, prepare_to_load, refuse_shape, size_range
from qk._training.tracing import exporting

_EPS = torch.finfo(torch.float32).eps


def device_in(factory_kwargs: dict[str, Any] | None) -> torch.device | None:
    """The state is float32 whatever dtype is asked for, as it is after `.to(dtype)`."""
    device: torch.device | None = torch.nn.factory_kwargs(factory_kwargs).get("device")
    return device


def check_num_channels(num_channels: int, per_channel: bool) -> None:
    if not per_channel:
        raise ValueError("num_channels is given, but the qscheme is per tensor")
    if type(num_channels) is not int or num_channels < 1:
        raise ValueError(f"num_channels is {num_channels!r}, but must be a positive int")


class Observer(WithArgs, ExactBuffers):
    """Tracks the range of the finite values that pass through it."""

    _version = 3  # of torch's observers' checkpoints; they misread any other
    _qschemes: ClassVar[tuple[torch.qscheme, ...]] = PER_TENSOR

    eps: Tensor
    min_val: Tensor
    max_val: Tensor

    def __init__(
        self,
        dtype: torch.dtype = torch.quint8,
        qscheme: torch.qscheme = torch.per_tensor_affine,
        reduce_range: bool = False,
        quant_min: int | None = None,
        quant_max: int | None = None,
        factory_kwargs: dict[str, Any] | None = None,
        eps: float = _EPS,
        is_dynamic: bool = False,
    ) -> None:
        super().__init__()
        self.dtype, self.qscheme, self.reduce_range, self.is_dynamic = (
            dtype,
            qscheme,
            reduce_range,
            is_dynamic,
        )
        self.has_customized_qrange = quant_min is not None and quant_max is not None
        self.quant_min, self.quant_max = integer_range(dtype, quant_min, quant_max, reduce_range)
        check_simulable(self)
        if qscheme not in self._qschemes:
            other = (
                "a PerChannel observer" if qscheme in PER_CHANNEL else "an observer that is not PerChannel"
            )
            raise ValueError(f"{type(self).__name__} cannot take qscheme {qscheme}, which needs {other}")
        if qscheme in SYMMETRIC and not self.quant_min <= symmetric_zero_point(self) <= self.quant_max:
            raise ValueError(
                f"a symmetric {dtype} has the zero point {symmetric_zero_point(self)}, which is outside the "
                f"range [{self.quant_min}, {self.quant_max}]"
            )
        if is_dynamic and (qscheme in PER_CHANNEL or getattr(self, "averaging_constant", None) != 1):
            raise ValueError("is_dynamic needs a per-tensor moving average, with an averaging_constant of 1")
        if not torch.finfo(torch.float32).tiny <= eps < math.inf:
            raise ValueError(f"eps is {eps}, but must be positive, and normal in float32")

        device = device_in(factory_kwargs)
        self.register_buffer("eps", torch.tensor([eps], dtype=torch.float32, device=device))
        for name, value in unobserved_range((0,) if qscheme in PER_CHANNEL else (), device).items():
            self.register_buffer(name, value)

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == 0:
            return x
        # The hosts also put observers on integer tensors, which torch's read as floats.
        values = x if x.is_floating_point() or x.is_complex() else x.float()
        expect_floats(self, values)
        step = step_of(self)
        if (shape := step.format.groups(x)) is not None and self.min_val.shape != shape:
            if self.min_val.numel():
                refuse_shape(type(self).__name__, self.min_val.shape, shape, x)
            size_range(self, shape, self.eps.device)
        state = State.around(self.min_val, self.max_val, self.eps)
        if not exporting():
            on = self.eps.new_ones(1, dtype=torch.uint8)
            state = state._replace(enabled=recompute.unless_repeated(on, self.eps))
        observe(values, step, state)
        return x

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """The scale and zero point of the range so far."""
        return calculate_qparams(self)

    def reset_min_max_vals(self) -> None:
        """Forgets the range, but not the channel count."""
        self.min_val.fill_(math.inf)
        self.max_val.fill_(-math.inf)

    def extra_repr(self) -> str:
        return f"min_val={self.min_val}, max_val={self.max_val}"

    def _range_to_merge(self) -> nn.Module:
        return self

    def _local_buffers(self) -> list[Tensor]:
        return [self.min_val, self.max_val]

    def _set_range(self, min_val: Tensor, max_val: Tensor) -> None:
        self.min_val.copy_(min_val)
        self.max_val.copy_(max_val)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        places = {name: (self, prefix + name) for name in (*RANGE, "eps")}
        prepare_to_load(places, step_of(self).format, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class MinMaxObserver(Observer):
    """The least and greatest values ever seen."""


class MovingAverageMinMaxObserver(MinMaxObserver):
    """The first batch sets the range. Each later one moves it by `averaging_constant * (new - old)`."""

    def __init__(
        self,
        averaging_constant: float = 0.01,
        dtype: torch.dtype = torch.quint8,
        qscheme: torch.qscheme = torch.per_tensor_affine,
        reduce_range: bool = False,
        quant_min: int | None = None,
        quant_max: int | None = None,
        eps: float = _EPS,
        is_dynamic: bool = False,
        factory_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.averaging_constant = averaging_constant
        super().__init__(dtype, qscheme, reduce_range, quant_min, quant_max, factory_kwargs, eps, is_dynamic)


class PerChannelMinMaxObserver(Observer):
    """`MinMaxObserver` for each index along `ch_axis`. `num_channels` sizes it before its first input."""

    _qschemes = PER_CHANNEL

    def __init__(
        self,
        ch_axis: int = 0,
        dtype: torch.dtype = torch.quint8,
        qscheme: torch.qscheme = torch.per_channel_affine,
        reduce_range: bool = False,
        quant_min: int | None = None,
        quant_max: int | None = None,
        factory_kwargs: dict[str, Any] | None = None,
        eps: float = _EPS,
        is_dynamic: bool = False,
        *,
        num_channels: int | None = None,
    ) -> None:
        if type(ch_axis) is not int:
            raise ValueError(f"ch_axis is {ch_axis!r}, but must be an int")
        self.ch_axis = ch_axis
        super().__init__(dtype, qscheme, reduce_range, quant_min, quant_max, factory_kwargs, eps, is_dynamic)
        if num_channels is not None:
            check_num_channels(num_channels, per_channel=True)
            size_range(self, (num_channels,), self.eps.device)


class MovingAveragePerChannelMinMaxObserver(PerChannelMinMaxObserver):
    """`MovingAverageMinMaxObserver` for each index along `ch_axis`."""

    def __init__(
        self,
        averaging_constant: float = 0.01,
        ch_axis: int = 0,
        dtype: torch.dtype = torch.quint8,
        qscheme: torch.qscheme = torch.per_channel_affine,
        reduce_range: bool = False,
        quant_min: int | None = None,
        quant_max: int | None = None,
        eps: float = _EPS,
        is_dynamic: bool = False,
        factory_kwargs: dict[str, Any] | None = None,
        *,
        num_channels: int | None = None,
    ) -> None:
        self.averaging_constant = averaging_constant
        super().__init__(
            *(ch_axis, dtype, qscheme, reduce_range, quant_min, quant_max, factory_kwargs, eps, is_dynamic),
            num_channels=num_channels,
        )


_OURS = (
    MinMaxObserver,
    MovingAverageMinMaxObserver,
    PerChannelMinMaxObserver,
    MovingAveragePerChannelMinMaxObserver,
)


def is_min_max(observer: nn.Module) -> bool:
    """Whether the kernels can stand in for it: it is one of these four or a host's, and not a subclass."""
    return type(observer) in _OURS or host_name(type(observer)) in [cls.__name__ for cls in _OURS]


def calculate_qparams(observer: Any) -> tuple[Tensor, Tensor]:
    """For a min/max observer, in the shapes and dtypes that torch's return."""
    min_val, max_val = observer.min_val, observer.max_val
    if min_val.numel() == 0:
        min_val, max_val = unobserved_range((1,), min_val.device).values()
    scale, zero_point = qparams_of(
        min_val.flatten(), max_val.flatten(), step_of(observer).format, observer.eps
    )
    if not (torch.compiler.is_compiling() or min_val.is_meta) and (min_val == math.inf).all():
        warnings.warn("qk: the observer has seen no finite value, so its scale is 1", stacklevel=3)
    return scale, zero_point.long() if observer.qscheme in SYMMETRIC else zero_point
