"""The module that the Quantizer puts on a tensor. It runs all three stages, and is itself the last."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from qk._functional import fake_quant
from qk._training import FakeQuantModule, State, Step, unobserved_range
from qk.quantization.spec import _plugged, _signature
from qk.quantization.spec._groups import group_shape, spread
from qk.quantization.spec._registry import Stage, replaces
from qk.quantization.spec.granularity import Layout, QuantizationGranularity
from qk.quantization.spec.qparams_calculator import QParamsCalculatorBase

if TYPE_CHECKING:
    from qk.quantization.spec.spec import QuantizationSpec


class _Role(NamedTuple):
    """What `make_quantizer` says of the tensor, passed through a plug-in's constructor in one piece."""

    spec: QuantizationSpec
    name: str
    is_weight: bool
    relu: bool
    dynamic: bool
    fixed: tuple[float, int] | None
    crosswise: bool  # the spec's axis suits a weight of (out, in), and this one is (in, out)


class FakeQuantizeImplBase(Stage, FakeQuantModule):
    """Observes a tensor and rounds it, each if its flag is on. A plug-in overrides `fake_quantize`.

    With no plug-in, a call is one kernel.

    Attributes:
        spec: With its axis and calculator filled in.
        min_val: With `max_val`, the observed range: (+inf, -inf) until there is one.
        relu: A ReLU comes first, whatever the flags.
    """

    REGISTRY: ClassVar[dict[str, Any]] = {}
    _NOT_CALLED: ClassVar = dict.fromkeys(["_fused_fake_quant_dequant", "quantize"], "fake_quantize")

    min_val: Tensor
    max_val: Tensor
    qparams_calculator: QParamsCalculatorBase

    def __init__(
        self,
        dtype: torch.dtype,
        granularity: QuantizationGranularity,
        target_dtype: torch.dtype,
        quant_min: int,
        quant_max: int,
        qparams_calculator: QParamsCalculatorBase,
        n_bits: int,
        *,
        _role: _Role,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.dtype, self.granularity, self.target_dtype = dtype, granularity, target_dtype
        self.quant_min, self.quant_max, self.n_bits = quant_min, quant_max, n_bits
        self.spec, self.name, self.is_weight, self.relu, self._dynamic, fixed, self._crosswise = _role
        self._unclaimed = set(kwargs)

        self._fixed = fixed is not None
        self._own_range = replaces(type(qparams_calculator.range_calculator), "generate_min_max")
        self._own_update = replaces(type(qparams_calculator), "update_running_range")
        self._own_qparams = replaces(type(qparams_calculator), "compute_qparams")
        self._own_rounding = replaces(type(self), "fake_quantize")
        self._observes_by_plugin = not self._fixed and (
            self._own_range or self._own_update or self._own_qparams
        )
        self._fused = not (self._fixed or self._observes_by_plugin or self._own_rounding)
        self._group_shape: tuple[int, ...] = ()  # as plug-ins last saw it

        if self._observes_by_plugin:
            self.qparams_calculator = qparams_calculator
        else:  # it holds only options, and would clutter the model as a submodule
            self.__dict__["qparams_calculator"] = qparams_calculator
        per_tensor = self._step.axis is None and self._step.block_size is None
        for name, end in unobserved_range(() if per_tensor else (0,)).items():
            self.register_buffer(name, end, persistent=self._range_owner() is not None)
        if fixed is not None:
            self._fix(*fixed)

    def forward(self, x: Tensor, *, relu: bool = False, observe: bool = True) -> Tensor:
        """For this call alone, `relu` applies a ReLU first, and `observe=False` leaves the state as it is."""
        if not (self.is_weight or self._dynamic) and self._step.update == "latest" and isinstance(x, Tensor):
            observe = observe and x.numel() > 0  # the kernel would take an empty tensor's range to be [0, 0]
        return self._run(x, relu or self.relu, observe)

    def fake_quantize(self, tensor: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        """Rounds to the grid, with a straight-through gradient. The qparams broadcast against the tensor."""
        of_full_rank = tensor.new_empty((1,) * tensor.dim())
        scale, zero_point, _ = torch.broadcast_tensors(scale, zero_point, of_full_rank)
        blocks = [-1 if size == 1 else 1 for size in scale.shape] if scale.numel() > 1 else None
        return fake_quant(
            tensor, scale, zero_point, self.quant_min, self.quant_max, block_size=blocks, divide=True
        )

    @property
    def is_dynamic(self) -> bool:
        """Each tensor gets qparams of its own, so `scale` and `zero_point` are not used."""
        return self._dynamic

    @property
    def is_fixed(self) -> bool:
        """The op before it sets the qparams, and nothing is observed."""
        return self._fixed

    @property
    def is_standard(self) -> bool:
        """It rounds as `quant` and then `dequant` do: no plug-in replaces `fake_quantize`."""
        return not self._own_rounding

    @property
    def _observes_extremes(self) -> bool:
        """Observing a tensor's least and greatest values is the same as observing all of it."""
        return not (self._own_range or self._own_qparams)

    def layout(self, rank: int) -> Layout:
        """The `axis` and `block_size` that the ops take for a tensor with this many dimensions."""
        if problem := self.granularity._misfit(rank):
            raise ValueError(f"{self._label()}: {problem}")
        return self.granularity._layout(rank, self.is_weight)

    def qparams_for(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and zero point that x would be rounded to with the observer off."""
        step = self._step_for(x)._replace(relu=self.relu)
        if self._dynamic:
            return self._observe(x.detach(), step, State.unobserved(step.groups(x) or (1,), x.device))
        return self.scale, self.zero_point

    def extra_repr(self) -> str:
        return f"{self.spec}{', relu' * self.relu}{', dynamic' * self._dynamic}{', fixed' * self._fixed}"

    def _label(self) -> str:
        return f"the quantizer {self.name!r}" if self.name else "a quantizer"

    def _fix(self, scale: float, zero_point: int) -> None:
        self.scale.fill_(scale)
        self.zero_point.fill_(zero_point)
        self.min_val.fill_((self.quant_min - zero_point) * scale)
        self.max_val.fill_((self.quant_max - zero_point) * scale)

    # The stages.

    @property
    def _step(self) -> Step:  # type: ignore[override]
        return self.qparams_calculator._step

    def _step_for(self, x: Tensor) -> Step:
        step = self._step
        if step.axis is None and step.block_size is None:
            return step
        layout = self.layout(x.dim())
        return step._replace(axis=layout.axis, block_size=layout.block_size)

    def _range_owner(self) -> nn.Module | None:
        return None if self._fixed or self._dynamic else self

    def _observe(self, x: Tensor, step: Step, state: State) -> tuple[Tensor, Tensor]:
        if not self._observes_by_plugin:
            return super()._observe(x, step, state)
        if not _plugged.is_traced():
            self._group_shape = group_shape(Layout(step.axis, step.block_size), x)
        _plugged.observe(self.qparams_calculator, not (self._own_update or self._own_qparams), x, step, state)
        return state.scale, state.zero_point

    def _fake_quant(
        self, x: Tensor, step: Step, scale: Tensor, zero_point: Tensor, enabled: Tensor
    ) -> Tensor:
        if not self._own_rounding:
            return super()._fake_quant(x, step, scale, zero_point, enabled)
        x = x.relu() if step.relu else x
        if not (_plugged.is_traced() or enabled):
            return x
        layout = Layout(step.axis, step.block_size)
        y = self.fake_quantize(x, spread(scale, layout, x), spread(zero_point, layout, x))
        if not isinstance(y, Tensor) or y.shape != x.shape:
            raise RuntimeError(
                f"{type(self).__name__}.fake_quantize must return a tensor of its input's shape"
            )
        return torch.where(enabled.view(()) != 0, y.to(x.dtype), x) if _plugged.is_traced() else y.to(x.dtype)

    def _export_to_onnx(self, x: Tensor, step: Step) -> Tensor:
        if self._own_rounding:
            raise RuntimeError(f"{self._label()} rounds by {type(self).__name__}, which ONNX cannot express")
        return super()._export_to_onnx(x, step)

    # State.

    def _size(self, shape: tuple[int, ...], x: Tensor) -> None:
        if self.min_val.numel() and self.min_val.shape != shape:
            raise RuntimeError(
                f"{self._label()} keeps ranges of shape {list(self.min_val.shape)}, but a tensor of shape "
                f'{list(x.shape)} needs {list(shape)}. If that size varies, use the "dynamic" calculator'
            )
        super()._size(shape, x)

    def _qparams_of(self, min_val: Tensor, max_val: Tensor) -> tuple[Tensor, Tensor]:
        if not self._own_qparams:
            return super()._qparams_of(min_val, max_val)
        ends = (end.reshape(self._group_shape or end.shape) for end in (min_val, max_val))
        scale, zero_point = _plugged.qparams_of_range(self.qparams_calculator, *ends)
        return scale.view_as(min_val), zero_point.view_as(min_val)

    def _set_range(self, min_val: Tensor, max_val: Tensor) -> None:
        if self._own_qparams:
            if torch.equal(min_val, self.min_val) and torch.equal(max_val, self.max_val):
                return
            from_range, _ = self._qparams_of(self.min_val, self.max_val)
            if not torch.equal(from_range.view_as(self.scale), self.scale):
                warnings.warn(
                    f"{type(self.qparams_calculator).__name__}'s scales do not follow from a range alone, so "
                    "they cannot be merged across ranks: each rank keeps its own",
                    stacklevel=3,
                )
                return
        super()._set_range(min_val, max_val)

    def get_extra_state(self) -> Tensor:
        return _signature.encode(_signature.signature(self.spec))

    def set_extra_state(self, state: Any) -> None:
        """`_check_saved_spec` has seen it, before anything was copied."""

    def _check_saved_spec(self, state_dict: dict[str, Any], prefix: str) -> None:
        saved = state_dict.get(prefix + "_extra_state")
        if saved is None or (isinstance(saved, Tensor) and saved.is_meta):
            return
        theirs, ours = _signature.decode(saved), _signature.signature(self.spec)
        if theirs != ours:
            where = f" ({prefix[:-1]})" if prefix else ""
            raise RuntimeError(
                f"cannot load {self._label()}{where}: it was saved as [{theirs}], but its spec is [{ours}]"
            )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        self._check_saved_spec(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


FakeQuantizeImplBase.register("default")(FakeQuantizeImplBase)
