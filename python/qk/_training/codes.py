"""A step inside `save_codes()`, which leaves a recipe for its result.

A parameter is rounded again, with that call's scale and zero point. Anything else is formed from the codes
that the kernel writes beside the result.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from qk import _torch
from qk._ops.autograd import Masked
from qk._ops.cuda_graphs import is_being_captured
from qk._ops.table import OPS
from qk._training.flags import read_flag
from qk._training.saving import Saver, derive
from qk._training.step import State, Step, cached_options, fake_quant, observe, observe_and_fake_quant

_MOST_CODES = 256
_observe_with_codes = OPS["_observe_with_codes"].overload
_decode = OPS["_decode"].overload


class _Rounding(NamedTuple):
    """One call's result in a fraction of its bytes, and what it was the result of."""

    mask: Tensor  # empty if x needs no gradient
    sources: tuple[Tensor, ...]  # the codes, which of them stand for a number, the scale and the zero point
    strides: tuple[int, ...]
    call: tuple[Step, bool, int, bool]  # with `dynamic`, x's version, and whether x needs a gradient
    readers: set[int]  # the modules that have had it, by the id of their flag


def saving_step(saver: Saver, x: Tensor, step: Step, state: State, enabled: Tensor, dynamic: bool) -> Tensor:
    """`observe_and_fake_quant`. If the state is `dynamic`, it is new, and will not be kept."""
    if saver.costs_nothing(x):
        y = observe_and_fake_quant(x, step, state, enabled)
        return derive(y, partial(_round_again, step), x, *_in_use(state, dynamic), enabled.clone())
    if not _has_codes(x, step, enabled):
        return observe_and_fake_quant(x, step, state, enabled)

    call = step, dynamic, _torch.version_of(x), x.requires_grad
    earlier: _Rounding | None = saver.roundings.get(x)
    # A module that gets the same tensor twice is most likely in a new pass, with new data in old memory.
    if earlier and earlier.call == call and id(enabled) not in earlier.readers:
        shares = dynamic
        if not dynamic and x.is_cpu:  # on a GPU, comparing the qparams would mean waiting for them
            observe(x, step, state)
            state = state._replace(enabled=torch.zeros_like(enabled))
            shares = all(map(torch.equal, earlier.sources[2:], (state.scale, state.zero_point)))
        if shares:
            earlier.readers.add(id(enabled))
            return _with_recipe(None, x, earlier)

    y, mask, *codes = _observe_with_codes(x.detach(), *state, enabled, x.requires_grad, *cached_options(step))
    _torch.increment_version(state[:4])
    saver.roundings[x] = rounding = _Rounding(
        mask, (*codes, *_in_use(state, dynamic)), y.stride(), call, {id(enabled)}
    )
    return _with_recipe(y, x, rounding)


def _in_use(state: State, dynamic: bool) -> tuple[Tensor, Tensor]:
    """The scale and zero point, as copies if they may move before the backward pass."""
    return (state.scale, state.zero_point) if dynamic else (state.scale.clone(), state.zero_point.clone())


def _round_again(step: Step, x: Tensor, scale: Tensor, zero_point: Tensor, enabled: Tensor) -> Tensor:
    return fake_quant(x, step, scale, zero_point, enabled)


def _has_codes(x: Tensor, step: Step, enabled: Tensor) -> bool:
    """A CUDA graph obeys the flag each time that it is replayed, so it must be ready for floats."""
    fits = x.dtype != torch.float64 and step.format.quant_max - step.format.quant_min < _MOST_CODES
    return fits and not is_being_captured(x) and read_flag(enabled)


def _with_recipe(y: Tensor | None, x: Tensor, rounding: _Rounding) -> Tensor:
    """Each reader gets a result and a gradient of its own, so that sharing changes no sum's order."""
    decode = partial(_from_codes, rounding.call[0], x.shape, rounding.strides, x.dtype)
    y = decode(*rounding.sources) if y is None else y
    return derive(_Rounded.apply(x, (y, rounding.mask)), decode, *rounding.sources)


def _from_codes(
    step: Step,
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    codes: Tensor,
    has_code: Tensor,
    scale: Tensor,
    zero_point: Tensor,
) -> Tensor:
    format, codes = step.format, codes.as_strided(shape, strides)
    y: Tensor = _decode(
        codes, scale, zero_point, has_code, format.quant_min, format.axis, format.block_size, dtype
    )
    return y


class _Rounded(Function):
    """Makes a result that is already there the output of x, with the straight-through gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, results: tuple[Tensor, Tensor]) -> Tensor:
        y, mask = results
        ctx.save_for_backward(mask)
        ctx.strides = y.stride()
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return Masked.backward(ctx, grad)[:2]
