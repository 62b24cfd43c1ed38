"""One step of fake quantization: observe a tensor, update the scale and zero point, round to them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from qk import _torch
from qk._formats import AffineFormat
from qk._ops.autograd import Masked
from qk._ops.shortcut import shortcut
from qk._ops.table import OPS

_observe = OPS["observe"].overload
_gated_fake_quant = OPS["gated_fake_quant"].overload
_FUSED_ARGUMENTS = [*OPS["_observe_fake_quant"].defaults]
_FUSED_OPTIONS = _FUSED_ARGUMENTS[_FUSED_ARGUMENTS.index("format") : _FUSED_ARGUMENTS.index("gain")]

Fold = tuple[()] | tuple[Tensor, bool]  # the fused op's `gain` and `unfold`, or nothing


class Step(NamedTuple):
    """The format to round to, and the options of `torch.ops.qk.observe` that move the range."""

    format: AffineFormat
    update: str = "extremes"
    averaging_constant: float = 0.01
    range_min: float | None = None
    range_max: float | None = None
    relu: bool = False
    clamp_min: float | None = None
    clamp_max: float | None = None

    @property
    def activation(self) -> dict[str, Any]:
        """The ops' arguments that say what x goes through first."""
        return {"relu": self.relu, "clamp_min": self.clamp_min, "clamp_max": self.clamp_max}

    def activate(self, x: Tensor) -> Tensor:
        """The same, in torch."""
        if self.clamp_min is not None and self.clamp_max is not None:
            return torch.nn.functional.hardtanh(x, self.clamp_min, self.clamp_max)
        return x.relu() if self.relu else x

    def clamped(self, low: float, high: float) -> Step:
        return Step(*self[:-2], low, high)  # the last two fields; `_replace` takes three times as long

    def without_activation(self) -> Step:
        return self._replace(relu=False, clamp_min=None, clamp_max=None)

    def grouped(self, axis: int | None, block_size: tuple[int, ...] | None = None) -> Step:
        return self._replace(format=self.format._replace(axis=axis, block_size=block_size))


class State(NamedTuple):
    """What a step updates in place, then the least scale and the observer's flag. None is 2^-23, and on."""

    min_val: Tensor
    max_val: Tensor
    scale: Tensor
    zero_point: Tensor
    eps: Tensor | None = None
    enabled: Tensor | None = None

    @classmethod
    def around(
        cls, min_val: Tensor, max_val: Tensor, eps: Tensor | None = None, enabled: Tensor | None = None
    ) -> State:
        """That range, with a new scale of 1 and zero point of 0 for each group."""
        zero_point = torch.zeros_like(min_val, dtype=torch.int32)
        return cls(min_val, max_val, torch.ones_like(min_val), zero_point, eps, enabled)

    @classmethod
    def fixed(cls, scale: Tensor, zero_point: Tensor) -> State:
        """With the observer off, so that no range is needed."""
        return cls(
            torch.empty_like(scale), torch.empty_like(scale), scale, zero_point, None, zero_point.new_zeros(1)
        )

    @classmethod
    def unobserved(cls, shape: tuple[int, ...], device: torch.device, eps: Tensor | None = None) -> State:
        min_val = torch.full(shape, torch.inf, dtype=torch.float32, device=device)
        return cls.around(min_val, -min_val, eps)

    @classmethod
    def blank(cls, shape: tuple[int, ...], device: torch.device) -> State:
        """For the update "latest", which uses none of it. Filling it would take four kernels."""
        dtypes = torch.float32, torch.float32, torch.float32, torch.int32
        return cls(*[torch.empty(shape, dtype=dtype, device=device) for dtype in dtypes])

    def flat(self) -> State:
        """Views with a group in each element of one dimension."""
        return self._replace(**{name: getattr(self, name).view(-1) for name in self._fields[:4]})

    def unobserving(self) -> State:
        """With the observer off, unless it is dynamic and so has no flag."""
        return self if self.enabled is None else self._replace(enabled=torch.zeros_like(self.enabled))


def observe(x: Tensor, step: Step, state: State) -> None:
    _observe(
        x.detach(),
        *state[:4],
        step.format.quant_min,
        step.format.quant_max,
        axis=step.format.axis,
        block_size=step.format.block_size,
        update=step.update,
        averaging_constant=step.averaging_constant,
        symmetric_zero_point=step.format.symmetric_zero_point,
        eps=state.eps,
        range_min=step.range_min,
        range_max=step.range_max,
        enabled=state.enabled,
        **step.activation,
    )


def observe_range(low: Tensor, high: Tensor, step: Step, state: State) -> None:
    """Updates the state as a tensor with these extremes would."""
    ends = torch.stack([low.flatten(), high.flatten()])
    observe(ends, step.grouped(axis=1).without_activation(), state.flat())


def qparams_of(
    min_val: Tensor, max_val: Tensor, format: AffineFormat, eps: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The scale and zero point of a known range, in its shape. An unobserved group gets 1 and 0."""
    state = State.unobserved(tuple(min_val.shape), min_val.device, eps)
    observe_range(min_val, max_val, Step(format), state)
    return state.scale, state.zero_point


def fake_quant(x: Tensor, step: Step, scale: Tensor, zero_point: Tensor, enabled: Tensor | None) -> Tensor:
    y: Tensor = _gated_fake_quant(
        x, scale, zero_point, **step.format.options, enabled=enabled, **step.activation
    )
    return y


class _Attached(Function):
    """Makes the kernel's result the output of x, with the straight-through gradient of its mask."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, results: tuple[Tensor, Tensor]) -> Any:
        y, mask = results
        ctx.save_for_backward(mask)
        ctx.strides, ctx.owns_gradient = y.stride(), False
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (mask,) = ctx.saved_tensors
        return masked(grad, mask, ctx.strides, ctx.owns_gradient), None


class _Fused(_Attached):
    """Runs the kernel too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, arguments: tuple[Any, ...]) -> Any:
        y, mask = direct().step(x, *arguments)
        ctx.save_for_backward(mask)
        ctx.strides, ctx.owns_gradient = y.stride(), False
        return y


def masked(grad: Tensor, mask: Tensor, strides: tuple[int, ...], is_owned: bool) -> Tensor:
    """The straight-through gradient. One that nothing else holds may be masked in place."""
    op = Masked.apply if grad.requires_grad else direct().mask_in_place if is_owned else direct().mask
    result: Tensor = op(grad, mask, strides)
    return result


def expect_own_gradient(y: Tensor) -> None:
    """For a step's result that only a layer or a max-pool reads. Those give a new gradient."""
    if hasattr(node := y.grad_fn, "owns_gradient"):
        node.owns_gradient = True  # type: ignore[union-attr]


class _Direct(NamedTuple):
    step: Callable[..., Any]
    mask: Callable[..., Any]
    encode: Callable[..., Any]
    decode: Callable[..., Any]
    round: Callable[..., Any]
    step_in_place: Callable[..., Any]
    mask_in_place: Callable[..., Any]
    encode_in_place: Callable[..., Any]
    fold_gradients_in_place: Callable[..., Any]
    apply: Callable[..., Any]
    attach: Callable[..., Any]


@cache
def direct() -> _Direct:
    """A small tensor's step is mostly Python, so the fused path skips torch's wrappers."""

    def of(name: str, overwrites: bool = False) -> Callable[..., Any]:
        return shortcut(name, _torch.direct_call(OPS[name].overload), overwrites)

    return _Direct(
        step=of("_observe_fake_quant"),
        mask=of("_straight_through"),
        encode=of("_observe_with_codes"),
        decode=of("_decode"),
        round=of("gated_fake_quant"),
        step_in_place=of("_observe_fake_quant", overwrites=True),
        mask_in_place=of("_straight_through", overwrites=True),
        encode_in_place=of("_observe_with_codes", overwrites=True),
        fold_gradients_in_place=of("_fold_gradients", overwrites=True),
        apply=_torch.direct_apply(_Fused),
        attach=_torch.direct_apply(_Attached),
    )


def fused_options(step: Step) -> tuple[Any, ...]:
    """The fused op's arguments from `format` to `clamp_max`."""
    named = {**step.format.options, **step._asdict(), "format": step.format.name}
    return tuple(named[name] for name in _FUSED_OPTIONS)


cached_options = lru_cache(maxsize=1024)(fused_options)


def observe_and_fake_quant(
    x: Tensor, step: Step, state: tuple[Any, ...], enabled: Any, fold: Fold = ()
) -> Tensor:
    """`observe` and then `fake_quant`, in one kernel, for an eager call. `state` has a State's fields."""
    with_mask = x.requires_grad and torch.is_grad_enabled()
    arguments = (*state, enabled, with_mask, *cached_options(step), *fold)
    y: Tensor = direct().apply(x, arguments) if with_mask else direct().step(x, *arguments)[0]
    _torch.increment_version(state[:4])
    return y
