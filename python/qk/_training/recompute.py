"""Activation checkpointing: a call that is run again must not observe again, and must round as it first did.

Each checkpointed region gets a tape. The first pass writes each call's scale, zero point and flag on it, and
a recomputation reads them back in order.

That is done inside ops, so that compiled code does it each time that it runs. The fused step is one op. Any
other has one before it observes, and one after. split_step.py has the form for a checkpoint inside compiled
code.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qk import _torch
from qk._ops.autograd import Masked, marks_state_changed
from qk._ops.cuda_graphs import is_being_captured
from qk._ops.native import LIBRARY
from qk._ops.table import OPS
from qk._training.ddp import keep_ranges_local
from qk._training.step import Fold, State, Step, fused_options
from qk._training.tracing import exporting

InUse = tuple[Tensor, Tensor, Tensor]  # a call's scale, zero point and flag
FUSED = OPS["_observe_fake_quant"]
FUSED_SCHEMA = str(_torch.schema_of(FUSED.overload)).removeprefix(f"qk::{FUSED.name}")


def may_repeat() -> bool:
    """Whether this call may be in a checkpoint, or be compiled and then put in one."""
    return not exporting() and (torch.compiler.is_compiling() or _torch.may_be_checkpointed())


class _Tape:
    """One region's snapshots. Each module has its own list, as a compiler may reorder unrelated calls."""

    def __init__(self) -> None:
        self.written: dict[int, list[InUse]] = {}
        self._unread: dict[int, Iterator[InUse]] = {}
        self._reader: object = None

    def read(self, module: int, reader: object) -> InUse:
        if reader != self._reader:  # a region is recomputed once for each backward pass
            self._reader = reader
            self._unread = {key: iter(snapshots) for key, snapshots in self.written.items()}
        if (snapshot := next(self._unread.get(module, iter(())), None)) is None:
            raise RuntimeError(
                "qk: a checkpointed function called a fake-quant module that it did not call, or called less "
                "often, in the forward pass. Or the module was moved or replaced before the backward pass"
            )
        return snapshot


def _tape_of(region: Any) -> _Tape:
    tape: _Tape = vars(region).setdefault("_qk_tape", _Tape())
    return tape


class _Position(NamedTuple):
    """Where a module is being called."""

    first_passes: list[list[InUse]]  # its list in each region that will be recomputed
    repeated: _Tape | None = None  # the innermost region that is being recomputed now
    reader: object = None  # and which recomputation of it this is


def _locate(module: int) -> _Position:
    regions = _torch.checkpoint_regions()
    first_passes = [_tape_of(region).written.setdefault(module, []) for region in regions.first_passes]
    tape = _tape_of(regions.repeated) if regions.certain else getattr(regions.repeated, "_qk_tape", None)
    if tape is not None and (regions.certain or module in tape.written):
        return _Position(first_passes, tape, regions.repetition)
    return _Position(first_passes)


# In each op, one of the module's buffers names it. With a number, no two could share compiled code.


def _before_observing(name: Tensor) -> _Position:
    keep_ranges_local()  # the one place where compiled code can
    call = _locate(id(name))
    if call.repeated is not None:
        return call
    # A CUDA graph is replayed in both passes, and its replay runs no Python.
    if call.first_passes and is_being_captured(name) and _torch.in_cuda_graph_trees():
        warnings.warn(
            "qk: a checkpointed function was compiled with CUDA graphs, which will observe its input twice. "
            "Compile around the checkpoint, or without CUDA graphs",
            stacklevel=2,
        )
    if _torch.in_backward():
        warnings.warn(
            "qk: a fake-quant module was called in a backward pass, but not by a checkpoint that qk can "
            "follow. If this repeats an earlier call, its input is observed twice and may round differently",
            stacklevel=2,
        )
    return call


def run_once(*args: Any) -> tuple[Any, InUse]:
    """`_observe_fake_quant`, whose arguments these are. A recomputation only rounds, as it did at first."""
    a = FUSED.bind(args, {})
    name = a["fake_quant_enabled"]
    call = _before_observing(name)
    if call.repeated is not None:
        a["scale"], a["zero_point"], a["fake_quant_enabled"] = call.repeated.read(id(name), call.reader)
        a["enabled"] = torch.zeros_like(name)
    results, in_use = FUSED.overload(*a.values()), (a["scale"], a["zero_point"], a["fake_quant_enabled"])
    for snapshots in call.first_passes:
        snapshots.append(copies(*in_use))
    return results, in_use


class WithMask(Masked):
    """The gradient of an op that gives x rounded, and its mask."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, op: Any, args: tuple[Any, ...]) -> Any:
        with _torch.below_autograd():
            y, mask = op(x, *args)
        ctx.mark_non_differentiable(mask)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(mask)
        ctx.strides = y.stride()
        return y, mask

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Any:  # type: ignore[override]
        return None if grad is None else Masked.backward(ctx, grad)[0], None, None


def _kept_step(*args: Any) -> Any:
    """A second run would move the range again, so the compiler must not choose one to save memory."""
    with _torch.saved_by_compiler(inputs=False):
        return _step(*args)


def fused_step(x: Tensor, step: Step, state: State, enabled: Tensor, fold: Fold = ()) -> Tensor:
    """`observe_and_fake_quant`, for a call that may be repeated."""
    with_mask = x.requires_grad and torch.is_grad_enabled()
    y: Tensor = _step(x, *state, enabled, with_mask, *fused_options(step), *fold)[0]
    return y


def _unless_repeated(observer_enabled: Tensor, name: Tensor) -> Tensor:
    """The observer's flag, but off in a recomputation."""
    repeated = _before_observing(name).repeated is not None
    return torch.zeros_like(observer_enabled) if repeated else observer_enabled.clone()


def _as_at_first(scale: Tensor, zero_point: Tensor, enabled: Tensor) -> InUse:
    """Copies of the arguments; in a recomputation, of those that the repeated call had."""
    snapshot, call = (scale, zero_point, enabled), _locate(id(enabled))
    if call.repeated is not None:
        snapshot = call.repeated.read(id(enabled), call.reader)
    for snapshots in call.first_passes:
        snapshots.append(copies(*snapshot))
    return copies(*snapshot)


def copies(scale: Tensor, zero_point: Tensor, enabled: Tensor) -> InUse:
    return scale.clone(), zero_point.clone(), enabled.clone()


def remembered(scale: Tensor, zero_point: Tensor, enabled: Tensor) -> InUse:
    """`as_at_first`, or plain copies where nothing will be recomputed."""
    snapshot: InUse = (as_at_first if may_repeat() else copies)(scale, zero_point, enabled)
    return snapshot


def _never_recomputed(scale: Tensor, zero_point: Tensor, enabled: Tensor) -> InUse:
    """A checkpoint inside compiled code is a request to the compiler, which would repeat the observer too.

    This kernel runs around the one that records the op, so it can ask for the copies to be kept instead.
    """
    with _torch.saved_by_compiler(), _torch.below_autograd():
        snapshot: InUse = as_at_first(scale, zero_point, enabled)
    return snapshot


def define(schema: str, kernel: Any, autograd: Any, fake: Any) -> Any:
    name = LIBRARY.define(schema)
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    LIBRARY.impl(name, autograd, "Autograd")
    torch.library.register_fake(f"qk::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.qk, name).default


_step = define(
    f"_repeatable_step{FUSED_SCHEMA}",
    lambda *args: run_once(*args)[0],
    lambda x, *args: WithMask.apply(x, _kept_step, args),
    FUSED.overload,
)
LIBRARY.impl("_repeatable_step", partial(marks_state_changed, _step), "ADInplaceOrView")
unless_repeated = define(
    "_unless_repeated(Tensor observer_enabled, Tensor name) -> Tensor",
    _unless_repeated,
    torch.library.fallthrough_kernel,
    lambda observer_enabled, name: torch.empty_like(observer_enabled),
)
as_at_first = define(
    "_as_at_first(Tensor scale, Tensor zero_point, Tensor enabled) -> (Tensor, Tensor, Tensor)",
    _as_at_first,
    _never_recomputed,
    copies,
)
