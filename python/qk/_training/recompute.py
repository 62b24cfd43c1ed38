"""Activation checkpointing: a call that is run again must not observe again, and must round as it first did.

Each checkpointed region gets a tape. The first pass writes each call's scale, zero point and flag on it, and
a recomputation reads them back in order. torch offers no public way to tell which region is running, so:

- A non-reentrant region is a frame, held in the closures of the saved-tensor hooks that both passes install.
- A reentrant one is an autograd Function. Its context is on the Python stack in the first pass, and is the
  current node in the second. That also covers other libraries' checkpoints, which are built the same way.

Both steps are ops, so that compiled code takes them each time that it runs.
"""

from __future__ import annotations

import inspect
import operator
import sys
import warnings
import weakref
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.utils.checkpoint import CheckpointPolicy

from qk._training.ddp import keep_ranges_local
from qk._training.tracing import exporting

_top_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_backward_pass = torch._C._current_graph_task_id  # -1 outside one
_forward_ad_allowed = torch._C._is_fwd_grad_enabled  # not inside a Function's forward, nor in inference mode

Snapshot = tuple[Tensor, Tensor, Tensor]


def may_be_checkpointed() -> bool:
    """A quick test, with no false negatives."""
    return (
        _top_hooks(True) is not None
        or _backward_pass() != -1
        or not (_forward_ad_allowed() or torch.is_inference_mode_enabled())
    )


class _Tape:
    """One region's snapshots. Each module has its own list, as a compiler may reorder unrelated calls."""

    def __init__(self) -> None:
        self.written: dict[int, list[Snapshot]] = {}
        self._unread: dict[int, Iterator[Snapshot]] = {}
        self._reader: object = None

    def read(self, module: int, reader: object) -> Snapshot:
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


class _Call(NamedTuple):
    """Where a module is being called."""

    first_passes: list[list[Snapshot]]  # its list in each region that will be recomputed
    repeated: _Tape | None = None  # the innermost region that is being recomputed now
    reader: object = None  # and which recomputation of it this is


def _hooks_innermost_first() -> list[Any]:
    """The pack hooks. torch shows only the top pair, so the stack is taken apart and put back."""
    pairs = []
    while (pair := _top_hooks(True)) is not None:
        pairs.append(pair)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    for pair in reversed(pairs):
        torch._C._autograd._push_saved_tensors_default_hooks(*pair)
    return [inspect.unwrap(pack) for pack, _ in pairs]


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _functions_in_forward() -> Iterator[FunctionCtx]:
    """Without the one that compiled code runs in, which is no checkpoint."""
    for frame in () if _forward_ad_allowed() else _callers():
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            context = frame.f_locals.get(code.co_varnames[0])
            if isinstance(context, FunctionCtx) and type(context).__name__ != "CompiledFunctionBackward":
                yield context


def _compiler_is_capturing() -> bool:
    """Such a graph is replayed in both passes, and its replay runs no Python."""
    return torch.cuda.is_current_stream_capturing() and any(
        frame.f_code.co_filename.endswith("cudagraph_trees.py") for frame in _callers()
    )


def _locate(module: int) -> _Call:
    first_passes = [_tape_of(context).written.setdefault(module, []) for context in _functions_in_forward()]
    for pack in _hooks_innermost_first():
        if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
            continue
        cells = zip(pack.__code__.co_freevars, pack.__closure__, strict=True)
        held = {name: cell.cell_contents for name, cell in cells}
        if "target_frame_ref" in held:
            return _Call(first_passes, _tape_of(held["target_frame_ref"]()), weakref.ref(pack))
        if "frame" not in held:
            raise RuntimeError(
                f"qk cannot follow non-reentrant checkpoints in torch {torch.__version__}, and would observe "
                "twice. Pass use_reentrant=True, or upgrade qk"
            )
        first_passes.append(_tape_of(held["frame"]).written.setdefault(module, []))
    tape = getattr(torch._C._current_autograd_node(), "_qk_tape", None)
    if tape is not None and module in tape.written:
        return _Call(first_passes, tape, _backward_pass())
    return _Call(first_passes)


# In both ops, one of the module's buffers names it. With a number, no two could share compiled code.


def _unless_repeated(observer_enabled: Tensor, name: Tensor) -> Tensor:
    """The observer's flag, but off in a recomputation."""
    keep_ranges_local()  # the one place where compiled code can
    call = _locate(id(name))
    if call.repeated is not None:
        return torch.zeros_like(observer_enabled)
    if call.first_passes and observer_enabled.is_cuda and _compiler_is_capturing():
        warnings.warn(
            "qk: a checkpointed function was compiled with CUDA graphs, which will observe its input twice. "
            "Compile around the checkpoint, or without CUDA graphs",
            stacklevel=2,
        )
    if _backward_pass() != -1:
        warnings.warn(
            "qk: a fake-quant module was called in a backward pass, but not by a checkpoint that qk can "
            "follow. If this repeats an earlier call, its input is observed twice and may round differently",
            stacklevel=2,
        )
    return observer_enabled.clone()


def _as_at_first(scale: Tensor, zero_point: Tensor, enabled: Tensor) -> Snapshot:
    """Copies of the arguments; in a recomputation, of those that the repeated call had."""
    snapshot, call = (scale, zero_point, enabled), _locate(id(enabled))
    if call.repeated is not None:
        snapshot = call.repeated.read(id(enabled), call.reader)
    for snapshots in call.first_passes:
        snapshots.append(copies(*snapshot))
    return copies(*snapshot)


def copies(scale: Tensor, zero_point: Tensor, enabled: Tensor) -> Snapshot:
    return scale.clone(), zero_point.clone(), enabled.clone()


def remembered(scale: Tensor, zero_point: Tensor, enabled: Tensor) -> Snapshot:
    """`as_at_first`, or plain copies where nothing will be recomputed."""
    repeatable = not exporting() and (torch.compiler.is_compiling() or may_be_checkpointed())
    snapshot: Snapshot = (as_at_first if repeatable else copies)(scale, zero_point, enabled)
    return snapshot


def _never_recomputed(scale: Tensor, zero_point: Tensor, enabled: Tensor) -> Snapshot:
    """A checkpoint inside compiled code is a request to the compiler, which would repeat the observer too.

    This kernel runs around the one that records the op, so it can ask for the copies to be kept instead.
    """
    tracing = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    nodes = tracing.tracer.graph.nodes if tracing else ()
    before = len(nodes)
    with torch._C._AutoDispatchBelowAutograd():
        snapshot: Snapshot = as_at_first(scale, zero_point, enabled)
    for node in islice(reversed(nodes), len(nodes) - before):
        for source in (node, *node.all_input_nodes):  # the updated state too, which later code may read
            _keep_results(source.args[0] if source.target is operator.getitem else source)
    return snapshot


def _keep_results(node: Any) -> None:
    if node.op == "call_function":
        for kept in (node, *(user for user in node.users if user.target is operator.getitem)):
            kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE


_LIBRARY = torch.library.Library("qk", "FRAGMENT")


def _define(schema: str, kernel: Any, autograd: Any, fake: Any) -> Any:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, autograd, "Autograd")
    torch.library.register_fake(f"qk::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.qk, name).default


unless_repeated = _define(
    "_unless_repeated(Tensor observer_enabled, Tensor name) -> Tensor",
    _unless_repeated,
    torch.library.fallthrough_kernel,
    lambda observer_enabled, name: torch.empty_like(observer_enabled),
)
as_at_first = _define(
    "_as_at_first(Tensor scale, Tensor zero_point, Tensor enabled) -> (Tensor, Tensor, Tensor)",
    _as_at_first,
    _never_recomputed,
    copies,
)
