"""The base of every fake-quant module: which way a call runs."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx import Proxy

from qk._training import recompute
from qk._training.ddp import keep_ranges_local
from qk._training.onnx import quantize_dequantize
from qk._training.state import (
    expect_floats,
)
from qk._training.stateful import Mergeable
from qk._training.step import State, Step, fake_quant, observe, observe_and_fake_quant
from qk._training.tracing import exporting, exporting_to_onnx, is_on

_jit_trace = torch._C._get_tracing_state
_in_torch_func = torch._C._are_functorch_transforms_active


def may_fuse() -> bool:
    """Whether this is a plain eager call: nothing traces it, transforms it, or will repeat it."""
    return not (
        torch.compiler.is_compiling()
        or _jit_trace()
        or recompute.may_be_checkpointed()
        or forward_ad._current_level >= 0
        or _in_torch_func()
    )


class FakeQuantModule(Mergeable):
    """Observes its input and fake-quantizes it, each if its flag is on.

    A subclass gives `_step`, and puts the buffers `min_val` and `max_val` (and `eps`, if it has one) on
    `_range_owner()`. To replace a stage, it overrides `_observe` or `_fake_quant` and clears `_fused`.
    """

    _fused = True  # both stages are the kernels', so one call may run them

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Proxy):  # torch.fx cannot see into a call, so it records the module
            return x.tracer.create_proxy("call_module", x.tracer.path_of_module(self), (x,), {})
        return self._run(x)

    def _run(self, x: Tensor, relu: bool = False, observing: bool = True) -> Tensor:
        """One call, which may add a ReLU in front, or keep the observer out of it."""
        expect_floats(self, x)
        step = self._step_for(x)
        if relu:
            step = step._replace(relu=True)
        fused = self._fused and may_fuse()
        if exported := not fused and exporting():
            if exporting_to_onnx():
                return self._export_to_onnx(x, step)
            self._expect_sized()

        if (state := self._state_for(x, step)) is None:
            return x.relu() if step.relu else x
        if not observing and state.enabled is not None:
            state = state._replace(enabled=torch.zeros_like(state.enabled))
        if exported:
            return self._run_in_stages(x, step, state)
        if not fused and (torch.compiler.is_compiling() or recompute.may_be_checkpointed()):
            return self._run_repeatably(x, step, state)
        keep_ranges_local()
        if fused:
            return observe_and_fake_quant(x, step, state, self._buffers["fake_quant_enabled"])
        return self._run_in_stages(x, step, state)

    def _qparams_in_use(self) -> tuple[Tensor, Tensor, Tensor]:
        """Copies of the scale, zero point and fake-quant flag, which a recomputation gets again."""
        return recompute.remembered(self.scale, self.zero_point, self.fake_quant_enabled)

    def _as_in_first_pass(self, tensor: Tensor) -> Tensor:
        """A copy, with no gradient, of something else that changes between a checkpoint's two passes."""
        return recompute.remembered(tensor.detach(), self.zero_point, self.fake_quant_enabled)[0]

    # What a subclass may override.

    def _step_for(self, x: Tensor) -> Step:
        """For options that depend on the input's rank."""
        return self._step

    def _observe(self, x: Tensor, step: Step, state: State) -> tuple[Tensor, Tensor]:
        """Updates the state unless `state.enabled` is off, and returns the scale and zero point to use."""
        if self._dynamic or self._range_owner() is not None:
            observe(x, step, state)
        return state.scale, state.zero_point

    def _fake_quant(
        self, x: Tensor, step: Step, scale: Tensor, zero_point: Tensor, enabled: Tensor
    ) -> Tensor:
        """The last three are this call's own copies, which may be saved for the backward pass."""
        return fake_quant(x, step, scale, zero_point, enabled)

    # The ways in which a call runs.

    def _run_in_stages(self, x: Tensor, step: Step, state: State) -> Tensor:
        """With public ops only, as an exported program must be."""
        scale, zero_point = self._observe(x.detach(), step, state)
        return self._fake_quant(x, step, *recompute.copies(scale, zero_point, self.fake_quant_enabled))

    def _run_repeatably(self, x: Tensor, step: Step, state: State) -> Tensor:
        """The same ops in a checkpoint's two passes, as selective checkpointing and compiled code require."""
        if state.enabled is not None:
            state = state._replace(enabled=recompute.unless_repeated(state.enabled, self.fake_quant_enabled))
        scale, zero_point = self._observe(x.detach(), step, state)
        return self._fake_quant(x, step, *recompute.as_at_first(scale, zero_point, self.fake_quant_enabled))

    def _export_to_onnx(self, x: Tensor, step: Step) -> Tensor:
        name = type(self).__name__
        if step.relu:
            x = x.relu()
        if not is_on(self._real_flags, "fake_quant_enabled"):
            return x
        if self._dynamic:
            raise RuntimeError(f"{name} finds a new range for each input, which qk cannot export to ONNX")
        if is_on(self._real_flags, "observer_enabled"):
            raise RuntimeError(f"{name}'s observer is on, which ONNX cannot express. Call disable_observer()")
        return quantize_dequantize(x, step, *self._frozen_qparams())

    def _frozen_qparams(self) -> tuple[Tensor, Tensor]:
        return self.scale, self.zero_point
