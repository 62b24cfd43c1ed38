"""The module that the Quantizer puts on a tensor. It runs all three stages, and is itself the last."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from qk import _torch
from qk._ops.functions import fake_quant
from qk._training import FakeQuantModule, FixedRule, State, Step, hosts, unobserved_range
from qk._training.state import checked_entries, expect_floats
from qk._training.step import expect_own_gradient
from qk.quantization.spec import _signature
from qk.quantization.spec._coverage import DataRange, Interval, span
from qk.quantization.spec._registry import Registry
from qk.quantization.spec._stages import reads_whole_tensor, stages_for
from qk.quantization.spec.granularity import Layout, QuantizationGranularity
from qk.quantization.spec.qparams_calculator import QParamsCalculatorBase, StatelessQParamsCalculatorBase

if TYPE_CHECKING:
    from qk.quantization._progress import Progress
    from qk.quantization.spec.spec import QuantizationSpec


class FakeQuantizeImplBase(Registry, FakeQuantModule):
    """Observes a tensor and rounds it, each if its flag is on. A plug-in overrides `fake_quantize`.

    With no plug-in, a call is one kernel.

    Attributes:
        spec: With its axis and calculator filled in.
        min_val: With `max_val`, the observed range: (+inf, -inf) until there is one.
        relu: If it is set, a ReLU comes first in every call.
    """

    REGISTRY: ClassVar[dict[str, Any]] = {}
    _IF_SIZE_VARIES = '. If that size varies, use the "dynamic" calculator'
    _NOT_CALLED: ClassVar = dict.fromkeys(["_fused_fake_quant_dequant", "quantize"], "fake_quantize")

    min_val: Tensor
    max_val: Tensor
    qparams_calculator: QParamsCalculatorBase
    relu = False

    _is_bypassed = False  # it is there only for another version of the checkpoint format
    _learns = False  # the optimizer trains its scale
    _always_observes = True  # its observer was switched on by hand or for calibration, and not for training
    # The Quantizer sets these two. No Quantizer drives a copy, so a copy has neither.
    _progress: Progress | None = None
    _data_range: DataRange | None = None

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
        _role: tuple[QuantizationSpec, str, bool, tuple[float, int] | None],  # from `make_quantizer`
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.dtype, self.granularity, self.target_dtype = dtype, granularity, target_dtype
        self.quant_min, self.quant_max, self.n_bits = quant_min, quant_max, n_bits
        self.spec, self.name, self.is_weight, self._fixed = _role
        self._unclaimed = set(kwargs)
        self._group_shape: tuple[int, ...] = ()  # as plug-ins last saw it

        step = qparams_calculator._step
        qparams_calculator._step = step._replace(format=step.format._replace(**self.spec._rounding_fields()))
        splits_batch = not self.is_weight and granularity._splits_batch()
        dynamic = splits_batch or isinstance(qparams_calculator, StatelessQParamsCalculatorBase)
        self._stages = stages_for(qparams_calculator, type(self), dynamic)
        self._reads_whole_tensor = reads_whole_tensor(qparams_calculator)
        if self._fixed is not None:
            self._stages = self._stages._replace(range_finder=None, rule=FixedRule())
        if self._stages.range_finder is None:  # it holds only options, and would clutter the model
            self.__dict__["qparams_calculator"] = qparams_calculator
        else:
            self.qparams_calculator = qparams_calculator

        for name, end in unobserved_range(() if step.format.per_tensor else (0,)).items():
            self.register_buffer(name, end, persistent=self._stages.rule.keeps_range)
        self._fix()

    def _fix(self) -> None:
        if self._fixed is not None:
            scale, zero_point = self._fixed
            self.scale.fill_(scale)
            self.zero_point.fill_(zero_point)
            self.min_val.fill_((self.quant_min - zero_point) * scale)
            self.max_val.fill_((self.quant_max - zero_point) * scale)

    def forward(
        self,
        x: Tensor,
        *,
        relu: bool = False,
        observe: bool = True,
        clamp: tuple[float, float] | None = None,
        _made_by: tuple[nn.Module, ...] | None = None,
        _to_layer: bool = False,
        _to_sum: bool = False,
    ) -> Tensor:
        """For this call alone, a ReLU or a hardtanh may come first, and `observe=False` keeps the state.

        Graph mode gives the private arguments, which `_graph/rewrite.py` explains. `_made_by` says that x is
        new, and names the modules that could have kept it. `_to_layer` says that the result's one reader is a
        layer or a max-pool, and `_to_sum` that its readers only add it.
        """
        if self._is_bypassed:
            return x
        keeps_latest = self._step.update == "latest" and not (self.is_weight or self.is_dynamic)
        if keeps_latest and isinstance(x, Tensor) and x.numel() == 0:
            observe = False  # the kernel would take an empty tensor's range to be [0, 0]
        relu = relu or self.relu
        if torch.compiler.is_compiling():
            return self._run(x, relu, observe, clamp)
        if self._data_range and observe and not self._is_validating() and self._data_range.is_due():
            expect_floats(self, x)
            self._data_range.note(x, self._step_for(x), relu, clamp)
        # A hook could keep x, the result, or its gradient.
        is_fresh = _made_by is not None
        is_unseen = (is_fresh or _to_layer) and not _torch.has_hooks(self, *_made_by or ())
        y = self._run(x, relu, observe, clamp, owns_x=is_fresh and is_unseen, is_saved=not _to_sum)
        if _to_layer and is_unseen:
            expect_own_gradient(y)
        return y

    def _for_layer(self, x: Tensor) -> Tensor:
        """A call whose result goes to a convolution or a linear layer alone."""
        y: Tensor = self(x, _to_layer=True) if type(self) is FakeQuantizeImplBase else self(x)
        return y

    def enable_observer(self, enabled: bool = True) -> None:
        super().enable_observer(enabled)
        self._always_observes = bool(enabled)

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """The scale and zero point that it rounds with."""
        if self.is_dynamic or self.spec._block_format():
            raise RuntimeError(f"{self._label()} has no one scale and zero point; call qparams_for(x)")
        return self.scale, self.zero_point

    def fake_quantize(self, tensor: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        """Rounds to the grid, with a straight-through gradient. The qparams broadcast against the tensor."""
        of_full_rank = tensor.new_empty((1,) * tensor.dim())
        scale, zero_point, _ = torch.broadcast_tensors(scale, zero_point, of_full_rank)
        blocks = tuple(-1 if size == 1 else 1 for size in scale.shape) if scale.numel() > 1 else None
        format = self._step.grouped(None, blocks).format
        format = format._replace(quant_min=self.quant_min, quant_max=self.quant_max)
        return fake_quant(tensor, scale, zero_point, **format.options)

    @property
    def is_dynamic(self) -> bool:
        """Each tensor gets qparams of its own, so `scale` and `zero_point` are not used."""
        return self._stages.rule.dynamic

    @property
    def is_fixed(self) -> bool:
        """The op before it sets the qparams, and nothing is observed."""
        return isinstance(self._stages.rule, FixedRule)

    @property
    def is_standard(self) -> bool:
        """It rounds as `quant` and then `dequant` do: no plug-in replaces `fake_quantize`."""
        return self._stages.rounder is None

    def layout(self, rank: int) -> Layout:
        """The `axis` and `block_size` that the ops take for a tensor with this many dimensions."""
        try:
            return self.granularity._layout(rank, self.is_weight)
        except ValueError as error:
            raise ValueError(f"{self._label()}: {error}") from None

    def qparams_for(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and zero point that x would be rounded to with the observer off."""
        if not self.is_dynamic:
            return self.scale, self.zero_point
        step = self._step_for(x)._replace(relu=self.relu)
        state = State.unobserved(step.format.groups(x) or (1,), x.device)
        return self._stages.observe(self, x.detach(), step, state)

    def extra_repr(self) -> str:
        return f"{self.spec}{', dynamic' * self.is_dynamic}{', fixed' * self.is_fixed}"

    def _label(self) -> str:
        return f"the quantizer {self.name!r}"

    def _is_validating(self) -> bool:
        """A part of the model that is held in eval mode, such as a frozen backbone, is still in training."""
        return not self.training and (self._progress is None or self._progress.is_validating)

    def _observes_in_eval(self) -> bool:
        return not self._is_validating() or self._always_observes

    def _forget(self) -> None:
        """The next batch will be the first. Until then the scale and zero point stay."""
        self.qparams_calculator._forget()
        if self._stages.rule.keeps_range:
            self.min_val.fill_(torch.inf)
            self.max_val.fill_(-torch.inf)

    @torch.no_grad()
    def _start_afresh(self) -> None:
        """As if it had seen no example. It observes until the next context or checkpoint."""
        self._forget()
        self.scale.fill_(1)
        self.zero_point.zero_()
        self._fix()
        self.enable_observer()
        self.enable_fake_quant()

    def _settle(self) -> None:
        """Brings `scale` up to date with the optimizer."""

    def _unclipped(self) -> Interval | None:
        """The values that it passes without clipping, over all of its groups. None until it has a range."""
        if self.is_dynamic or span(self.min_val, self.max_val) is None:
            return None
        return span(*((end - self.zero_point) * self.scale for end in (self.quant_min, self.quant_max)))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_progress": None, "_data_range": None}

    def _is_bare(self) -> bool:
        return type(self) is FakeQuantizeImplBase and not self.relu and super()._is_bare()

    @property
    def _step(self) -> Step:  # type: ignore[override]
        return self.qparams_calculator._step

    def _step_for(self, x: Tensor) -> Step:
        format = (step := self._step).format
        suits_x = format.block_size is None and (format.axis is None or 0 <= format.axis < x.dim())
        return step if suits_x else step.grouped(*self.layout(x.dim()))

    def _export_to_onnx(self, x: Tensor, step: Step) -> Tensor:
        if not self.is_standard:
            raise RuntimeError(f"{self._label()} rounds by {type(self).__name__}, which ONNX cannot express")
        return super()._export_to_onnx(x, step)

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


def check_saved_quantizers(model: nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    """Raises now what loading any of the model's quantizers would."""
    for name, module in model.named_modules(prefix=prefix[:-1]):
        if isinstance(module, FakeQuantizeImplBase):
            module._check_saved_spec(state_dict, f"{name}.")
            checked_entries(module._places(f"{name}."), module._step.format, state_dict, f"{name}.")


FakeQuantizeImplBase.register("default")(FakeQuantizeImplBase)
hosts.register("fake_quantize", "FakeQuantizeBase", FakeQuantizeImplBase)
