"""A step inside `save_codes()`, which leaves a recipe for its result.

A parameter is rounded again, with that call's scale and zero point. Anything else is formed from the codes
that the kernel writes beside the result.
"""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qk import _torch
from qk._formats import AffineFormat
from qk._ops.cuda_graphs import is_being_captured
from qk._training.flags import read_flag
from qk._training.saving import Saver
from qk._training.step import State, Step, cached_options, direct, observe, observe_and_fake_quant

_MOST_CODES = 256


class _Rounding(NamedTuple):
    """One call's result in a fraction of its bytes, and what it was the result of."""

    mask: Tensor  # empty if x needs no gradient
    decode: partial[Tensor]
    encoded: tuple[Tensor, ...]  # the codes, `has_code`, the scale and the zero point
    call: tuple[Step, bool, int, bool]  # with `dynamic`, x's version, and whether x needs a gradient
    readers: set[int]  # the modules that have had it, by the id of their flag


def saving_step(saver: Saver, x: Tensor, step: Step, state: State, enabled: Tensor, dynamic: bool) -> Tensor:
    """`observe_and_fake_quant`. If the state is `dynamic`, it is new, and will not be kept."""
    if saver.costs_nothing(x):
        y = observe_and_fake_quant(x, step, state, enabled)
        return saver.note(
            y,
            partial(_round_again, _rounding_options(step)),
            (x,),
            (*_in_use(state, dynamic), enabled.clone()),
        )
    if not _has_codes(x, step.format, enabled):
        return observe_and_fake_quant(x, step, state, enabled)

    call = step, dynamic, _torch.version_of(x), x.requires_grad
    rounding: Any = saver.roundings[id(x)][1] if id(x) in saver.roundings else None
    # A module that gets the same tensor twice is most likely in a new pass, with new data in old memory.
    shares = rounding is not None and rounding.call == call and id(enabled) not in rounding.readers
    if shares and not dynamic and (shares := x.is_cpu):  # comparing qparams on a GPU would wait for them
        observe(x, step, state)
        state = state._replace(enabled=torch.zeros_like(enabled))
        shares = all(map(torch.equal, rounding.encoded[2:], (state.scale, state.zero_point)))

    if shares:
        # Each reader gets a result and a gradient of its own, so that sharing changes no sum's order.
        rounding.readers.add(id(enabled))
        y = rounding.decode(*rounding.encoded)
    else:
        y, mask, *codes = direct().encode(x.detach(), *state, enabled, x.requires_grad, *cached_options(step))
        _torch.increment_version(state[:4])
        decode = partial(_decode, step.format, y.shape, y.stride(), y.dtype)
        rounding = _Rounding(mask, decode, (*codes, *_in_use(state, dynamic)), call, {id(enabled)})
        saver.roundings.add(x, rounding)
    return saver.note(direct().attach(x, (y, rounding.mask)), rounding.decode, (), rounding.encoded)


def overwriting_step(
    saver: Saver, x: Tensor, step: Step, state: State, enabled: Tensor, dynamic: bool, is_saved: bool
) -> Tensor:
    """The same for an activation that nothing else reads. A shortcut gives the result its memory.

    The result gets codes only if it `is_saved` by one of its own readers.
    """
    if not _has_codes(x, step.format, enabled):
        return observe_and_fake_quant(x, step, state, enabled)
    op = direct().encode_in_place if is_saved else direct().step_in_place
    rounded, mask, *codes = op(x.detach(), *state, enabled, x.requires_grad, *cached_options(step))
    y: Tensor = direct().attach(x, (rounded, mask))
    _torch.increment_version((x, *state[:4]))  # so that autograd would object if it had saved x after all
    if not is_saved:
        return y
    decode = partial(_decode, step.format, y.shape, y.stride(), y.dtype)
    return saver.note(y, decode, (), (*codes, *_in_use(state, dynamic)))


def _has_codes(x: Tensor, format: AffineFormat, enabled: Tensor) -> bool:
    """A CUDA graph obeys the flag each time that it is replayed, so it must be ready for floats."""
    fits = x.dtype != torch.float64 and format.quant_max - format.quant_min < _MOST_CODES
    return fits and not is_being_captured(x) and read_flag(enabled)


def _in_use(state: State, dynamic: bool) -> tuple[Tensor, Tensor]:
    """The scale and zero point, as copies if they may move before the backward pass."""
    return (state.scale, state.zero_point) if dynamic else (state.scale.clone(), state.zero_point.clone())


@lru_cache(maxsize=1024)
def _rounding_options(step: Step) -> dict[str, Any]:
    return step.format.options | step.activation


def _round_again(options: dict[str, Any], x: Tensor, scale: Tensor, zero_point: Tensor, on: Tensor) -> Tensor:
    y: Tensor = direct().round(x, scale, zero_point, enabled=on, **options)
    return y


def _decode(format: AffineFormat, shape: Any, strides: Any, dtype: torch.dtype, *encoded: Tensor) -> Tensor:
    codes, has_code, scale, zero_point = encoded
    options = format.quant_min, format.axis, format.block_size, dtype
    y: Tensor = direct().decode(codes.as_strided(shape, strides), scale, zero_point, has_code, *options)
    return y
