"""torch.ao.quantization's fake-quant modules, on qk's kernels."""

from __future__ import annotations

from abc import ABC
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from qk import _torch
from qk._dropin.constructor import WithArgs
from qk._dropin.observers import (
    MovingAverageMinMaxObserver,
    Observer,
    calculate_qparams,
    check_num_channels,
    device_in,
    is_min_max,
)
from qk._dropin.settings import (
    ANY_INTEGERS,
    PER_CHANNEL,
    SYMMETRIC,
    check_simulable,
    integer_range,
    is_custom,
    step_of,
)
from qk._dropin.unset import unset_qparams
from qk._formats import AffineFormat
from qk._training import FakeQuantModule, FixedRule, Rule, Stages, State, Step
from qk._training.ddp import keep_ranges_local
from qk._training.module import is_plain_call
from qk._training.state import FLOATS, QPARAMS, replace
from qk._training.step import observe_and_fake_quant
from qk._training.tracing import exporting, is_on

_DERIVED = ("_stages", "_min_max", "_fused")  # the last two are in pickles of format 1


class ObserverRule(Rule):
    """Runs the module's observer as it is, where no kernel can stand in for it."""

    keeps_range = False

    def observe(self, module: Any, x: Tensor, step: Step, state: State) -> tuple[Tensor, Tensor]:
        if is_on(module._real_flags, "observer_enabled") if exporting() else state.enabled:
            module.activation_post_process(x)
            self._take_qparams(module)
        return module.scale, module.zero_point

    def merge(self, module: Any, min_val: Tensor, max_val: Tensor) -> None:
        observer = module.activation_post_process
        following = module.observer_enabled or torch.equal(module.scale, observer.calculate_qparams()[0])
        observer._set_range(min_val, max_val)
        if following and (min_val < torch.inf).any():
            self._take_qparams(module)

    @torch.no_grad()
    def _take_qparams(self, module: Any) -> None:
        for name, value in zip(QPARAMS, module.activation_post_process.calculate_qparams(), strict=True):
            own = getattr(module, name)
            if own.shape != value.shape:
                with torch.inference_mode(False):
                    replace(module, name, own.detach().new_empty(value.shape))
            getattr(module, name).copy_(value)


# ABC comes first, as in the hosts' classes, or Python would not let `accelerate` swap one for the other.
class FakeQuantize(ABC, WithArgs, FakeQuantModule):
    """`torch.ao.quantization.FakeQuantize`, with the same arguments, results and checkpoints.

    Args:
        observer: A class or constructor. qk's four min/max observers, and torch's, run in qk's kernels. Any
            other runs as it is.
        num_channels: Sizes per-channel state now, rather than at the first input.
        observer_kwargs: For the observer, as are the other arguments.
    """

    _version = 2  # the hosts' checkpoints have 1, and they do not read it
    _flag_dtype: ClassVar[torch.dtype] = torch.uint8

    activation_post_process: Any

    def __init__(
        self,
        observer: Callable[..., nn.Module] = MovingAverageMinMaxObserver,
        quant_min: int | None = None,
        quant_max: int | None = None,
        is_dynamic: bool = False,
        *,
        num_channels: int | None = None,
        **observer_kwargs: Any,
    ) -> None:
        super().__init__(self._flag_dtype, device_in(observer_kwargs.get("factory_kwargs")))
        if isinstance(observer, nn.Module):
            raise ValueError("observer is an instance, but must be a class, or a constructor from with_args")
        if custom := is_custom(quant_min, quant_max):
            observer_kwargs.update(quant_min=quant_min, quant_max=quant_max)
        self.activation_post_process = observer(is_dynamic=is_dynamic, **observer_kwargs)
        check_simulable(self.activation_post_process)
        if custom:  # torch's observers leave it to the module to check these against the dtype
            integer_range(self.activation_post_process.dtype, quant_min, quant_max, reduce_range=False)

        for name in ("dtype", "qscheme", "quant_min", "quant_max"):
            setattr(self, name, getattr(self.activation_post_process, name))
        self.is_dynamic = getattr(self.activation_post_process, "is_dynamic", is_dynamic)
        self.ch_axis = getattr(self.activation_post_process, "ch_axis", -1)
        self.is_per_channel = self.qscheme in PER_CHANNEL
        self._stages = self._choose_stages()
        if num_channels is not None:
            check_num_channels(num_channels, self.is_per_channel)
            self._resize((num_channels,))
        elif (
            self._range_owner() is not None
            and self.is_per_channel
            and self.activation_post_process.min_val.numel()
        ):
            self._resize(self.activation_post_process.min_val.shape)

    def forward(self, x: Tensor) -> Tensor:
        # The commonest call needs no sizing, and takes a short cut: a small tensor's time is mostly Python.
        simple = self._stages.fused and not self.is_per_channel and isinstance(x, Tensor)
        if simple and is_plain_call() and not _torch.saved_tensor_hooks():
            observer: Any = self._modules["activation_post_process"]
            if (step := step_of(observer, eager=True)).format.axis is None and x.dtype in FLOATS:
                keep_ranges_local()
                own, seen = self._buffers, observer._buffers
                state = (
                    seen["min_val"],
                    seen["max_val"],
                    own["scale"],
                    own["zero_point"],
                    seen["eps"],
                    own["observer_enabled"],
                )
                return observe_and_fake_quant(x, step, state, own["fake_quant_enabled"])
        return super().forward(x)

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """The scale and zero point of the observer's range, which conversion uses."""
        observer = self.activation_post_process
        return observer.calculate_qparams() if self._range_owner() is None else calculate_qparams(observer)

    def extra_repr(self) -> str:
        names = (
            "fake_quant_enabled",
            "observer_enabled",
            "quant_min",
            "quant_max",
            "dtype",
            "qscheme",
            "ch_axis",
        )
        return ", ".join(f"{name}={getattr(self, name)}" for name in (*names, *QPARAMS))

    def __setattr__(self, name: str, value: Any) -> None:
        replaces_observer = name == "activation_post_process" and name in self._modules
        if replaces_observer:
            check_simulable(value)
        super().__setattr__(name, value)
        if replaces_observer:
            self._stages = self._choose_stages()

    def __getstate__(self) -> dict[str, Any]:
        """Pickles are a stored format, so they leave out the stages, whose classes may change."""
        return {name: value for name, value in super().__getstate__().items() if name not in _DERIVED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name not in _DERIVED})
        self._stages = self._choose_stages()

    @cached_property
    def _stages(self) -> Stages:  # type: ignore[override]
        """For a subclass whose `__setstate__` does not call this class's."""
        return self._choose_stages()

    def _choose_stages(self) -> Stages:
        return Stages(rule=Rule() if is_min_max(self.activation_post_process) else ObserverRule())

    @property
    def _step(self) -> Step:  # type: ignore[override]
        observer: Any = self._modules["activation_post_process"]
        if self._stages.rule.keeps_range:
            return step_of(observer)
        axis = self.ch_axis if self.is_per_channel else None
        return Step(AffineFormat(ANY_INTEGERS, observer.quant_min, observer.quant_max, axis=axis))

    def _range_owner(self) -> nn.Module | None:
        return self._modules["activation_post_process"] if self._stages.rule.keeps_range else None

    def _range_to_merge(self) -> nn.Module | None:
        """A subclass of qk's observers runs as it is, but has a range that merges like theirs."""
        observer = self.activation_post_process
        return observer if isinstance(observer, Observer) else self._range_owner()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: Any, *args: Any, **kwargs: Any
    ) -> None:
        if self._range_owner() is not None and local_metadata.get("version", 1) < FakeQuantize._version:
            state_dict.update(unset_qparams(state_dict, prefix, self._step.format))
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)


class FusedMovingAvgObsFakeQuantize(FakeQuantize):
    """`FakeQuantize` with the defaults and checkpoints of torch's fused module, but not its formula."""

    _flag_dtype = torch.int64

    def __init__(
        self,
        observer: Callable[..., nn.Module] = MovingAverageMinMaxObserver,
        quant_min: int = 0,
        quant_max: int = 255,
        **observer_kwargs: Any,
    ) -> None:
        super().__init__(observer, quant_min, quant_max, **observer_kwargs)
        self.is_symmetric_quant = self.qscheme in SYMMETRIC


class FixedQParamsFakeQuantize(FakeQuantize):
    """What `accelerate` makes of the hosts' module of this name, which follows a sigmoid or tanh."""

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        return self.scale, self.zero_point

    def _choose_stages(self) -> Stages:
        return Stages(rule=FixedRule())
