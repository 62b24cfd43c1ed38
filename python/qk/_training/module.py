"""The base of every fake-quant module: its state, and which way a call runs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.utils.checkpoint import checkpoint

from qk import _qdq, _torch
from qk._buffers import ExactBuffers
from qk._training import fold, recompute
from qk._training.codes import overwriting_step, saving_step
from qk._training.ddp import keep_ranges_local
from qk._training.flags import set_flag
from qk._training.saving import current_saver, is_ordinary
from qk._training.sharded import Shards, is_dtensor
from qk._training.split_step import split_step
from qk._training.stages import Stages
from qk._training.state import (
    FLAGS,
    QPARAMS,
    RANGE,
    Places,
    expect_floats,
    prepare_to_load,
    refuse_shape,
    replace,
    size_range,
)
from qk._training.step import Fold, State, Step, fake_quant, observe_and_fake_quant
from qk._training.tracing import RealFlags, exporting, exporting_to_onnx, is_on, may_fuse


def is_plain_call() -> bool:
    """Whether this is a plain eager call: nothing traces it, transforms it, or will repeat it."""
    return not (torch.compiler.is_compiling() or _torch.may_be_checkpointed() or _torch.is_transformed())


def _repeatable_step(
    x: Tensor, step: Step, state: State, enabled: Tensor, fold: Fold = (), again: bool = False
) -> Tensor:
    """That kernel, as ops that a checkpoint or a compiler may repeat."""
    if again or (torch.compiler.is_dynamo_compiling() and _torch.compiler_may_repeat()):
        return split_step(x, step, state, enabled, fold)
    return recompute.fused_step(x, step, state, enabled, fold)


def _is_exact_in_16_bits(bound: float) -> bool:
    fraction, exponent = math.frexp(bound)
    return fraction * 256 % 1 == 0 and abs(exponent) < 14


class FakeQuantModule(ExactBuffers):
    """Observes its input and fake-quantizes it, each if its flag is on.

    A subclass gives `_step` and `_stages`, and puts the buffers `min_val` and `max_val` (and `eps`, if it has
    one) on `_range_owner()`.
    """

    fake_quant_enabled: Tensor
    observer_enabled: Tensor
    scale: Tensor
    zero_point: Tensor

    _step: Step
    _stages = Stages()
    _rounds_again = False  # in compiled code, the backward pass is to repeat the rounding of this weight
    _IF_SIZE_VARIES = ""  # advice, for the end of an error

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
        set_flag(self.fake_quant_enabled, bool(enabled))
        self._track_flags()

    def disable_fake_quant(self) -> None:
        self.enable_fake_quant(False)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Proxy):  # torch.fx cannot see into a call, so it records the module
            return x.tracer.create_proxy("call_module", x.tracer.path_of_module(self), (x,), {})
        return self._run(x)

    # The ways in which a call runs.

    def _run(
        self,
        x: Tensor,
        relu: bool = False,
        observing: bool = True,
        clamp: tuple[float, float] | None = None,
        owns_x: bool = False,
        is_saved: bool = True,
    ) -> Tensor:
        """One call, which may add a hardtanh and a ReLU in front, keep the observer out, or overwrite x."""
        expect_floats(self, x)
        step = self._step_for(x)
        if clamp is not None:
            step = step.clamped(*clamp)
            # The kernel clamps in float32, where torch would round the bounds to x's dtype.
            if relu or (x.dtype.itemsize == 2 and not all(map(_is_exact_in_16_bits, clamp))):
                x, step = step.activate(x), step.without_activation()
        if relu:
            step = step._replace(relu=True)
        plain = is_plain_call()
        if not plain and exporting():
            if exporting_to_onnx():
                return self._export_to_onnx(x, step)
            self._expect_sized()

        if (state := self._state_for(x, step)) is None:
            return step.activate(x)
        if not (observing and (self.training or self._observes_in_eval())):
            state = state.unobserving()
        if is_dtensor(x):
            return self._run_sharded(x, step, state)
        saver = current_saver() if plain else None
        saver = saver if saver and is_ordinary(x) and x.numel() else None
        if self._stages.fused and plain:
            keep_ranges_local()
            enabled: Any = self._buffers["fake_quant_enabled"]
            dynamic = self._stages.rule.dynamic
            if saver and owns_x:
                return overwriting_step(saver, x, step, state, enabled, dynamic, is_saved)
            if saver:
                return saving_step(saver, x, step, state, enabled, dynamic)
            return observe_and_fake_quant(x, step, state, enabled)
        again = self._is_rounded_again()
        if self._stages.fused and may_fuse():
            return _repeatable_step(x, step, state, self.fake_quant_enabled, again=again)

        # From here on the ops are public ones, as an exported program's must be. They are the same in a
        # checkpoint's two passes, as selective checkpointing and compiled code require.
        scale, zero_point = self._stages.observe(self, x.detach(), step, self._observing_once(state))
        rounder = self._stages.rounder
        if saver and rounder is None and scale.shape == zero_point.shape == (step.format.groups(x) or (1,)):
            return saving_step(saver, x, step, State.fixed(scale, zero_point), self.fake_quant_enabled, False)
        in_use = recompute.remembered(scale, zero_point, self.fake_quant_enabled)
        if rounder is not None:
            return rounder(self, x, step, *in_use)
        if again:  # to the compiler, a checkpoint is a request to save only its inputs
            return checkpoint(fake_quant, x, step, *in_use, use_reentrant=False)  # type: ignore[no-any-return]
        return fake_quant(x, step, *in_use)

    def _is_rounded_again(self) -> bool:
        """Whether to ask the compiler for that. Inside a checkpoint, it decides for itself."""
        if not (self._rounds_again and torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled()):
            return False
        return may_fuse() and not _torch.in_compiled_subgraph()

    def _observing_once(self, state: State) -> State:
        if not recompute.may_repeat():
            if not exporting():
                keep_ranges_local()
        elif state.enabled is not None:
            return state._replace(enabled=recompute.unless_repeated(state.enabled, self.fake_quant_enabled))
        return state

    def _run_sharded(self, x: Tensor, step: Step, state: State) -> Tensor:
        """The state is that of the whole tensor, and the same on every rank. Each rounds its own shard."""
        if not self._takes_shards():
            raise RuntimeError(
                f"{self._label()} cannot take a DTensor, since it has a plug-in or learns its scale"
            )
        shards = Shards(self._label(), self.scale, x, step.format.block_of(x))
        # Two rows that hold each group's extremes move the state as x would.
        ends = torch.stack([end.flatten() for end in shards.extremes(step, everyones=True)])
        flat = self._observing_once(state).flat()
        qparams = self._stages.rule.observe(self, ends, step.grouped(axis=1).without_activation(), flat)
        scale, zero_point, on = recompute.remembered(*qparams, self.fake_quant_enabled)
        return shards.around(self._round_shard(shards, step, shards.own(scale), shards.own(zero_point), on))

    def _takes_shards(self) -> bool:
        return self._stages.fused

    def _round_shard(
        self, shards: Shards, step: Step, scale: Tensor, zero_point: Tensor, on: Tensor
    ) -> Tensor:
        return fake_quant(shards.local, step.grouped(None, shards.block), scale, zero_point, on)

    def _run_folded(self, weight: Tensor, gain: Tensor, unfold: bool) -> Tensor:
        """A call on `weight * gain`, as fold.py describes."""
        step, plain = self._step_for(weight), is_plain_call()
        if unfold and not plain:  # a live batch norm's statistics move before any recomputation
            gain = recompute.remembered(gain, self.zero_point, self.fake_quant_enabled)[0]
        repeatable = not plain and unfold and may_fuse()
        if not ((plain or repeatable) and self._is_bare() and fold.fits_kernel(weight, gain, step)):
            return fold.in_torch(self, weight, gain, unfold)
        state: Any = self._state_for(weight, step)
        enabled: Any = self._buffers["fake_quant_enabled"]
        if not (self.training or self._observes_in_eval()):
            state = state.unobserving()
        if repeatable:
            gains = fold.by_channel(gain), True
            return _repeatable_step(weight, step, state, enabled, gains, self._is_rounded_again())
        keep_ranges_local()
        return fold.in_kernel(weight, gain, unfold, step, state, enabled)

    def _observes_in_eval(self) -> bool:
        """Whether the observer, if it is on, also works in eval mode. torch's do."""
        return True

    def _is_bare(self) -> bool:
        """Whether calling it would do no more than run the fused kernel."""
        return self._stages.fused and not _torch.has_hooks(self)

    def _export_to_onnx(self, x: Tensor, step: Step) -> Tensor:
        name = self._label()
        x = step.activate(x)
        if not is_on(self._real_flags, "fake_quant_enabled"):
            return x
        if self._stages.rule.dynamic:
            raise RuntimeError(f"{name} finds a new range for each input, which qk cannot export to ONNX")
        if is_on(self._real_flags, "observer_enabled"):
            raise RuntimeError(f"{name}'s observer is on, which ONNX cannot express. Call disable_observer()")
        return _qdq.fake_quantize(x, step.format, *self._frozen_qparams())

    def _label(self) -> str:
        return type(self).__name__

    def _step_for(self, x: Tensor) -> Step:
        """For options that depend on the input's rank."""
        return self._step

    def _frozen_qparams(self) -> tuple[Tensor, Tensor]:
        return self.scale, self.zero_point

    def _qparams_in_use(self) -> tuple[Tensor, Tensor, Tensor]:
        """Copies of the scale, zero point and fake-quant flag, which a recomputation gets again."""
        return recompute.remembered(self.scale, self.zero_point, self.fake_quant_enabled)

    # Finding and sizing the state.

    def _range_owner(self) -> nn.Module | None:
        """None if no range of ours is kept: the qparams are fixed, dynamic, or another observer's."""
        return self if self._stages.rule.keeps_range else None

    def _state_for(self, x: Tensor, step: Step) -> State | None:
        """Sized for x. None if x is empty and does not fit it, as then there is nothing to do."""
        shape = step.format.groups(x)
        if self._stages.rule.dynamic:
            new = State.blank if step.update == "latest" and self._stages.fused else State.unobserved
            return new(shape or (1,), x.device) if x.numel() else None
        own: Any = self._buffers  # much faster than attributes
        qparams: Any = own if "scale" in own else self._parameters
        ranges: Any = {} if (owner := self._range_owner()) is None else owner._buffers
        if ranges and shape is not None and not (ranges["min_val"].shape == shape == qparams["scale"].shape):
            if x.numel() == 0:
                return None
            self._size(shape, x)
        ends = ranges.get("min_val"), ranges.get("max_val")
        return State(
            *ends, qparams["scale"], qparams["zero_point"], ranges.get("eps"), own["observer_enabled"]
        )

    def _expect_sized(self) -> None:
        owner: Any = self._range_owner()
        if owner is not None and owner.min_val.numel() == 0:
            raise RuntimeError(
                f"{self._label()} has not run, so its state has no shape yet. Run the model once "
                "before exporting it"
            )

    def _size(self, shape: tuple[int, ...], x: Tensor) -> None:
        owner: Any = self._range_owner()
        for tensor, unsized in ((owner.min_val, 0), (self.scale, 1), (self.zero_point, 1)):
            if tensor.numel() != unsized and tensor.shape != shape:
                refuse_shape(self._label(), tensor.shape, shape, x, self._IF_SIZE_VARIES)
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

    # What `sync_ranges` and DistributedDataParallel need.

    def _range_to_merge(self) -> nn.Module | None:
        return self._range_owner()

    def _set_range(self, min_val: Tensor, max_val: Tensor) -> None:
        self._stages.rule.merge(self, min_val, max_val)

    def _follows_range(self) -> Tensor:
        """For each group: false if its qparams were set by hand or learned, with the observer off."""
        owner: Any = self._range_owner()
        scale, zero_point = self._stages.rule.qparams(self, owner.min_val, owner.max_val)
        return (self.observer_enabled != 0) | ((self.scale == scale) & (self.zero_point == zero_point))

    def _refresh_qparams(self, wanted: Tensor) -> None:
        owner: Any = self._range_owner()
        wanted = wanted & (owner.min_val < torch.inf)
        qparams = self._stages.rule.qparams(self, owner.min_val, owner.max_val)
        for name, value in zip(QPARAMS, qparams, strict=True):
            self._write_where(wanted, name, value)

    def _write_where(self, wanted: Tensor, name: str, value: Tensor) -> None:
        own = getattr(self, name)
        own.copy_(torch.where(wanted, value, own).view_as(own))

    def _local_buffers(self) -> list[Tensor]:
        """Those that each rank keeps for itself until `sync_ranges`."""
        if (owner := self._range_owner()) is None:
            return []
        return [self.scale, self.zero_point, *(getattr(owner, name) for name in RANGE)]

    # Keeping the state sound through what nn.Module does to it.

    def train(self, mode: bool = True) -> Any:
        # Compiled code that sizes the state in inference mode leaves tensors that nothing else may update.
        for module in self.modules() if mode and not torch.is_inference_mode_enabled() else ():
            for name, buffer in module._buffers.items():
                if name in (*RANGE, *QPARAMS) and buffer is not None and buffer.is_inference():
                    replace(module, name, buffer.clone())
        return super().train(mode)

    def _places(self, prefix: str) -> Places:
        places: dict[str, Any] = {name: (self, prefix + name) for name in (*FLAGS, *QPARAMS)}
        owner: Any = self._range_owner()
        for path, module in self.named_modules(prefix=prefix[:-1]):
            if module is owner:
                names = module._buffers.keys() & {*RANGE, "eps"}
                places.update({name: (module, f"{path}.{name}" if path else name) for name in sorted(names)})
        return places

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        prepare_to_load(self._places(prefix), self._step.format, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._track_flags()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        was_meta = self.observer_enabled.is_meta
        super()._apply(fn, recurse)
        if was_meta and not self.observer_enabled.is_meta:
            self._start_afresh()
        self._track_flags()
        return self

    def _start_afresh(self) -> None:
        """After `to_empty`, for a subclass whose state nothing else will set."""

    def __setattr__(self, name: str, value: Any) -> None:
        """A scale or zero point that is set by hand takes the dtype that the kernels keep it in."""
        if name in QPARAMS and name in self._buffers:
            if isinstance(value, nn.Parameter):
                owner = type(self).__name__
                raise TypeError(f"{owner}'s {name} is observed; qk.LearnableFakeQuantize trains it")
            if type(value) is Tensor:
                value = value.round() if name == "zero_point" and value.is_floating_point() else value
                value = value.detach().to(getattr(self, name).dtype).contiguous()
        super().__setattr__(name, value)
        if name in FLAGS:
            self._track_flags()

    def _track_flags(self) -> None:
        if not torch.compiler.is_compiling():
            self._real_flags = RealFlags({name: self._buffers.get(name) for name in FLAGS})
