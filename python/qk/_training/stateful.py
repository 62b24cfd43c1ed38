"""What a fake-quant module keeps: its flags, range, scale and zero point."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qk._buffers import ExactBuffers
from qk._training.state import (
    FLAGS,
    QPARAMS,
    RANGE,
    prepare_to_load,
    refuse_shape,
    replace,
    size_range,
)
from qk._training.step import State, Step, qparams_of
from qk._training.tracing import RealFlags


class Stateful(ExactBuffers):
    """Holds, sizes and loads the state."""

    fake_quant_enabled: Tensor
    observer_enabled: Tensor
    scale: Tensor
    zero_point: Tensor

    _step: Step
    _learned = False  # the scale and zero point are parameters
    _dynamic = False  # each input gets qparams of its own, whatever the observer's flag, and nothing is kept

    def __init__(self, flag_dtype: torch.dtype = torch.uint8, device: torch.device | None = None) -> None:
        super().__init__()
        for name in FLAGS:
            self.register_buffer(name, torch.ones(1, dtype=flag_dtype, device=device))
        self.register_buffer("scale", torch.ones(1, dtype=torch.float32, device=device))
        self.register_buffer("zero_point", torch.zeros(1, dtype=torch.int32, device=device))
        self._track_flags()

    def enable_observer(self, enabled: bool = True) -> None:
        self.observer_enabled.fill_(bool(enabled))
        self._track_flags()

    def disable_observer(self) -> None:
        self.enable_observer(False)

    def enable_fake_quant(self, enabled: bool = True) -> None:
        self.fake_quant_enabled.fill_(bool(enabled))
        self._track_flags()

    def disable_fake_quant(self) -> None:
        self.enable_fake_quant(False)

    def train(self, mode: bool = True) -> Any:
        # Compiled code that sizes the state in inference mode leaves tensors that nothing else may update.
        for module in self.modules() if mode and not torch.is_inference_mode_enabled() else ():
            for name, buffer in module._buffers.items():
                if name in (*RANGE, *QPARAMS) and buffer is not None and buffer.is_inference():
                    replace(module, name, buffer.clone())
        return super().train(mode)

    def _range_owner(self) -> nn.Module | None:
        """None if no range of ours is kept: the qparams are fixed, dynamic, or another observer's."""
        return None if self._dynamic else self

    def _qparams_of(self, min_val: Tensor, max_val: Tensor) -> tuple[Tensor, Tensor]:
        return qparams_of(min_val, max_val, self._step, getattr(self._range_owner(), "eps", None))

    def _state_for(self, x: Tensor, step: Step) -> State | None:
        """Sized for x. None if x is empty and does not fit it, as then there is nothing to do."""
        shape = step.groups(x)
        if self._dynamic:
            return State.unobserved(shape or (1,), x.device) if x.numel() else None
        own: Any = self._buffers  # much faster than attributes
        qparams: Any = own if "scale" in own else self._parameters
        if (owner := self._range_owner()) is None:
            no_range: Any = None
            return State(
                no_range, no_range, qparams["scale"], qparams["zero_point"], None, own["observer_enabled"]
            )
        ranges: Any = owner._buffers
        if shape is not None and not (ranges["min_val"].shape == shape == qparams["scale"].shape):
            if x.numel() == 0:
                return None
            self._size(shape, x)
        return State(
            ranges["min_val"],
            ranges["max_val"],
            qparams["scale"],
            qparams["zero_point"],
            ranges.get("eps"),
            own["observer_enabled"],
        )

    def _expect_sized(self) -> None:
        owner: Any = self._range_owner()
        if owner is not None and owner.min_val.numel() == 0:
            raise RuntimeError(
                f"{type(self).__name__} has not run, so its state has no shape yet. Run the model once "
                "before exporting it"
            )

    def _size(self, shape: tuple[int, ...], x: Tensor) -> None:
        owner: Any = self._range_owner()
        for tensor, unsized in ((owner.min_val, 0), (self.scale, 1), (self.zero_point, 1)):
            if tensor.numel() != unsized and tensor.shape != shape:
                refuse_shape(self, tensor.shape, shape, x)
        self._resize(shape)

    def _resize(self, shape: tuple[int, ...]) -> None:
        """Gives that shape to whatever has none yet."""
        owner: Any = self._range_owner()
        if owner is not None and owner.min_val.shape != shape:
            size_range(owner, shape, self.observer_enabled.device)
        with torch.inference_mode(False):
            for name in QPARAMS:
                if (value := getattr(self, name)).shape != shape:
                    replace(self, name, value.detach().reshape(()).expand(shape).clone())

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        places: dict[str, Any] = {name: (self, prefix + name) for name in (*FLAGS, *QPARAMS)}
        owner: Any = self._range_owner()
        for path, module in self.named_modules(prefix=prefix[:-1]):
            if module is owner:
                names = module._buffers.keys() & {*RANGE, "eps"}
                places.update({name: (module, f"{path}.{name}" if path else name) for name in sorted(names)})
        prepare_to_load(places, self._step, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._track_flags()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._track_flags()
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        """A scale or zero point that is set by hand takes the dtype that the kernels keep it in."""
        if name in QPARAMS and isinstance(value, nn.Parameter) and not self._learned:
            raise TypeError(f"{type(self).__name__}'s {name} is observed; qk.LearnableFakeQuantize trains it")
        if name in QPARAMS and name in self._buffers and type(value) is Tensor:
            if name == "zero_point" and value.is_floating_point():
                value = value.round()
            value = value.detach().to(getattr(self, name).dtype).contiguous()
        super().__setattr__(name, value)
        if name in FLAGS:
            self._track_flags()

    def _track_flags(self) -> None:
        if not torch.compiler.is_compiling():
            self._real_flags = RealFlags({name: self._buffers.get(name) for name in FLAGS})


class Mergeable(Stateful):
    """What `sync_ranges` and DistributedDataParallel need of a module."""

    def _range_to_merge(self) -> nn.Module | None:
        return self._range_owner()

    def _set_range(self, min_val: Tensor, max_val: Tensor) -> None:
        owner: Any = self._range_owner()
        following = self._follows_range()
        owner.min_val.copy_(min_val)
        owner.max_val.copy_(max_val)
        self._refresh_qparams(following)

    def _follows_range(self) -> Tensor:
        """For each group: false if its qparams were set by hand or learned, with the observer off."""
        owner: Any = self._range_owner()
        scale, zero_point = self._qparams_of(owner.min_val, owner.max_val)
        return (self.observer_enabled != 0) | ((self.scale == scale) & (self.zero_point == zero_point))

    def _refresh_qparams(self, wanted: Tensor) -> None:
        owner: Any = self._range_owner()
        wanted = wanted & (owner.min_val <= owner.max_val)
        for name, value in zip(QPARAMS, self._qparams_of(owner.min_val, owner.max_val), strict=True):
            self._write_where(wanted, name, value)

    def _write_where(self, wanted: Tensor, name: str, value: Tensor) -> None:
        own = getattr(self, name)
        own.copy_(torch.where(wanted, value, own).view_as(own))

    def _local_buffers(self) -> list[Tensor]:
        """Those that each rank keeps for itself until `sync_ranges`."""
        if (owner := self._range_owner()) is None:
            return []
        return [self.scale, self.zero_point, *(getattr(owner, name) for name in RANGE)]
