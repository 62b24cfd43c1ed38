"""Spares a repeated call on a GPU its planning.

Checking a call, laying it out and finding its Triton kernels takes longer than most of those kernels run. So
a call that comes again is recorded: its allocations, copies and launches are written out as a function of its
tensors. Later calls of that kind run only the function. A call's kind is all that the planner can see of it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qk._ops.cuda_graphs import is_being_captured

KINDS = 4096  # that are remembered, over all ops
_ALIGNMENT = 16  # Triton compiles a kernel for whether each pointer is a multiple of this


def _extent(tensor: Tensor) -> int:
    """In bytes."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def _number(tensor: Tensor) -> str | None:
    """As text, which tells -0 from 0, and finds NaN equal to itself. Beside a GPU, others are refused."""
    return repr(tensor.item()) if tensor.numel() == 1 else None


def _holds_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, tuple | list) and any(map(_holds_tensor, value)))


def _overlap_in_part(addresses: Sequence[int], extents: Sequence[int]) -> bool:
    last = end = 0
    for start, extent in sorted(zip(addresses, extents, strict=True)):
        if last < start < end:
            return True
        last, end = start, start + extent
    return False


class _Recorder(TorchFunctionMode):
    """Writes a line of Python for each launch, and for each torch call that gives a tensor on the device."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = list(tensors)  # t0, t1 and so on, kept alive so that no other takes the same identity
        self.constants: dict[str, Any] = {}
        self.lines = [f"def replay({', '.join(f't{i}' for i in range(len(tensors)))}):"]
        self.is_whole = True

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and not result.is_cpu:
            self.lines.append(f"t{len(self.tensors)} = {self.call(function, args, kwargs or {})}")
            self.tensors.append(result)
        elif isinstance(result, Tensor) and any(isinstance(a, Tensor) and not a.is_cpu for a in args):
            self.is_whole = False  # the host has read the device's data, and may act on it
        return result

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        named = (f"{name}={self.expression(value)}" for name, value in kwargs.items())
        return f"{self.expression(function)}({', '.join([*map(self.expression, args), *named])})"

    def expression(self, value: Any) -> str:
        if isinstance(value, Tensor):
            index = next((i for i, tensor in enumerate(self.tensors) if tensor is value), None)
            self.is_whole &= index is not None
            return f"t{index}"
        if _holds_tensor(value):
            return f"({', '.join(map(self.expression, value))},)"
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def function(self, results: Any) -> Callable[..., Any] | None:
        source = "\n    ".join([*self.lines, f"return {self.expression(results)}"])
        exec(source, self.constants)
        return self.constants["replay"] if self.is_whole else None


_recorder: ContextVar[_Recorder | None] = ContextVar("qk's recorder", default=None)


def note_launch(launcher: Callable[[], Callable[..., Any]], arguments: tuple[Any, ...]) -> None:
    """`launcher()` gives the function that starts the same kernel again."""
    if recorder := _recorder.get():
        recorder.lines.append(recorder.call(launcher(), arguments, {}))


@dataclass
class _Kind:
    calls: int = 0  # a kind that comes only once, such as one with a new scale, is not worth recording
    replay: Callable[..., Any] | None = None
    extents: Sequence[int] = ()  # of the call's tensors

    def record(self, tensors: list[Tensor], call: Callable[[], Any]) -> Any:
        recorder = _Recorder(tensors)
        token = _recorder.set(recorder)
        try:
            with recorder:
                results = call()
        finally:
            _recorder.reset(token)
        self.extents = [*map(_extent, tensors)]
        self.replay = recorder.function(results)
        return results


@lru_cache(maxsize=KINDS)
def _kind(*description: Hashable) -> _Kind:
    return _Kind()


def remembering(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The same kernel, for an op whose first argument is a tensor on the call's device."""

    def run(*args: Any, **kwargs: Any) -> Any:
        # The planner reads the values of CPU tensors, and has more to check in a CUDA graph.
        if args[0].is_cpu or is_being_captured(args[0]):
            return kernel(*args, **kwargs)

        tensors, addresses = [], []
        description: list[Any] = [kernel, *kwargs]
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor):
                address = value.data_ptr()
                tensors.append(value)
                addresses.append(address)
                description += (
                    value.dtype,
                    value.shape,
                    value.stride(),
                    _number(value) if value.is_cpu else value.device,
                    address % _ALIGNMENT,
                    addresses.index(address),
                )
            else:
                description.append(repr(value) if type(value) in (float, list) else value)

        kind = _kind(*description)
        if kind.replay and not _overlap_in_part(addresses, kind.extents):
            if args[0].is_cuda and args[0].get_device() != torch.cuda.current_device():
                with torch.cuda.device_of(args[0]):
                    return kind.replay(*tensors)
            return kind.replay(*tensors)
        call = partial(kernel, *args, **kwargs)
        results = kind.record(tensors, call) if kind.calls == 1 else call()
        kind.calls += 1
        return results

    return run
