"""The fused step as two ops, for compiled code that may round again in the backward pass.

A compiler can only repeat an op whole, and the observer must not run twice. So the first op observes and
gives copies of the qparams, which the compiler keeps. The second rounds to those, and may be repeated.

The forward pass is still one kernel. The first op runs it, and leaves the results on its copy of the scale.
The second takes them if they are there, and otherwise computes them, so it is as pure as it claims to be.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from qk import _torch
from qk._training import recompute
from qk._training.recompute import FUSED, InUse, copies, define
from qk._training.step import Fold, State, Step, fused_options


def split_step(x: Tensor, step: Step, state: State, enabled: Tensor, fold: Fold) -> Tensor:
    """`observe_and_fake_quant`, for the compiler to repeat in place of saving the result."""
    options = x.requires_grad and torch.is_grad_enabled(), *fused_options(step), *fold
    if _torch.in_compiled_subgraph():
        return _both(x, *state, enabled, *options)
    # A checkpoint is a request to save only its inputs. It also keeps DDP's graph cuts from parting the ops.
    return checkpoint(_both, x, *state, enabled, *options, use_reentrant=False)  # type: ignore[no-any-return]


def _both(x: Tensor, *args: Any) -> Tensor:
    options = args[len(State._fields) + 1 :]
    y: Tensor = _round(x, *_OBSERVE[int(x.dim() == 4)](x.detach(), *args), *options)[0]
    return y


def _observe_and_leave_results(x: Tensor, *args: Any) -> InUse:
    results, in_use = recompute.run_once(x, *args)
    scale, zero_point, enabled = copies(*in_use)
    vars(scale)["_qk_results"] = {x.stride(): results}  # the mask's bits are in the order of x's memory
    return scale, zero_point, enabled


def _observe_once(is_image: bool, *args: Any) -> Any:
    with _torch.saved_by_compiler(inputs=False), _torch.below_autograd():
        return _OBSERVE[is_image](*args)


def _fake_in_use(*args: Any) -> InUse:
    a = FUSED.bind(args, {})
    return copies(a["scale"], a["zero_point"], a["fake_quant_enabled"])


def _round_to(x: Tensor, scale: Tensor, zero_point: Tensor, *options: Any) -> Any:
    return FUSED.overload(x, *State.fixed(scale, zero_point), *options)


def _take_results(x: Tensor, scale: Tensor, *args: Any) -> Any:
    return vars(scale).pop("_qk_results", {}).get(x.stride()) or _round_to(x, scale, *args)


_ARGUMENTS = recompute.FUSED_SCHEMA.partition(" -> ")[0]
_OPTIONS = _ARGUMENTS[_ARGUMENTS.index("Tensor? fake_quant_enabled") :]

# These bump no versions, since a checkpoint that runs eagerly would refuse the state that it has saved.
_OBSERVE: list[Any] = [
    define(
        f"{name}{_ARGUMENTS} -> (Tensor, Tensor, Tensor)",
        _observe_and_leave_results,
        partial(_observe_once, is_image),
        _fake_in_use,
    )
    for name, is_image in (("_observe_for_rounding", False), ("_observe_image_for_rounding", True))
]
# Inductor gives each op a copy of x, unless the first may take any strides. But it would make an image
# channels-last for that op alone.
_OBSERVE[False].tags.append(torch.Tag.flexible_layout)
_round: Any = define(
    f"_round_as_observed(Tensor x, Tensor scale, Tensor zero_point, {_OPTIONS} -> (Tensor, Tensor)",
    _take_results,
    lambda x, *args: recompute.WithMask.apply(x, _round, args),
    _round_to,
)
