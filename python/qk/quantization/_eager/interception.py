"""Hands each torch function that a module's forward calls to that module's handler."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qk import _torch
from qk._training.saving import Saver, new_saver
from qk.quantization._eager.override import Override
from qk.quantization._op_schemas import OP_SCHEMAS


class ForwardState:
    """What a handler remembers during one call of its module's forward."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}  # of each op, by its place in the code
        self.casts: list[tuple[Tensor, Tensor]] = []  # a weight in another dtype or place, and the weight
        self.rounded: dict[Any, Tensor] = {}  # the module's own state

    def uncast(self, x: Tensor) -> Tensor:
        for cast, weight in self.casts:
            if cast is x:
                return weight
        return x


Handler = Callable[[Any, tuple[Any, ...], dict[str, Any], ForwardState], Any]  # runs (func, args, kwargs)
Edges = Callable[[str, int, Tensor], Tensor]  # passes on the module's "input" or "output" of that index


class _Interceptor(TorchFunctionMode):
    def __init__(self, handler: Handler, saver: Saver | None) -> None:
        super().__init__()
        self.current, self.saver = (handler, ForwardState()), saver
        self.is_traced = torch.compiler.is_compiling()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        handler, state = self.current
        # Hooks around the whole forward would disturb the model's own autograd Functions, and torch.func.
        operands = None if getattr(func, "__name__", "") in OP_SCHEMAS else args
        with self.saver.hooks(operands) if self.saver else nullcontext():
            return handler(func, args, kwargs or {}, state)


# The compiler may inline it in the model's code. After a graph break it would compile it alone, where it
# cannot see the calling line, and reuse the result for other ops.
_torch.never_compile_alone(_Interceptor.__torch_function__)


class InterceptedForward(Override):
    """Hooks would not do: they miss a direct call of `forward`, and Ctrl-C skips the one that cleans up."""

    def __init__(
        self, module: nn.Module, handler: Handler, edges: Edges | None, saves_codes: bool = False
    ) -> None:
        super().__init__(module)
        self.handler, self.edges, self.saves_codes = handler, edges, saves_codes

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Nested modules share one mode, so that an op costs the same at any depth.
        modes = [mode for mode in _torch.function_modes() if isinstance(mode, _Interceptor)]
        if not modes:
            return self._in_new_mode(args, kwargs)
        # Compiled code gets a mode of its own, since a checkpoint in it may change nothing from outside.
        mode, is_foreign = modes[-1], torch.compiler.is_compiling() and not modes[-1].is_traced
        outer, mode.current = mode.current, (unchanged if is_foreign else self.handler, ForwardState())
        try:
            return self._in_new_mode(args, kwargs) if is_foreign else self._forward(mode, args, kwargs)
        finally:
            mode.current = outer

    def _in_new_mode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with new_saver(self.saves_codes) as saver, (mode := _Interceptor(self.handler, saver)):
            return self._forward(mode, args, kwargs)

    def _forward(self, mode: _Interceptor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.edges is None:
            return self.call_original(args, kwargs)
        # A forward may add to a list or dict of its caller's, so it must get that very one and not a copy.
        rounding, given = _Swap(_at_edge(self.edges, mode, "input")), (args, kwargs)
        try:
            output = self.call_original(*rounding.apply(given))
            return _torch.pytree.tree_map_only(Tensor, _at_edge(self.edges, mode, "output"), output)
        finally:
            _Swap(rounding.original_of).apply(given)


class _Swap:
    """Changes the tensors in nested values. Lists and dicts are changed in place."""

    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        self.change = change
        self.pairs: list[tuple[Tensor, Tensor]] = []  # each changed tensor, and what it became

    def apply(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple([self.apply(each) for each in value])
        if type(value) not in (list, dict, OrderedDict, defaultdict):
            before, copy = len(self.pairs), _torch.pytree.tree_map_only(Tensor, self._changed, value)
            return copy if len(self.pairs) > before else value
        for key in range(len(value)) if type(value) is list else list(value):
            before, new = len(self.pairs), self.apply(value[key])
            if len(self.pairs) > before:
                value[key] = new
        return value

    def _changed(self, x: Tensor) -> Tensor:
        if (y := self.change(x)) is not x:
            self.pairs.append((x, y))
        return y

    def original_of(self, x: Tensor) -> Tensor:
        for old, new in reversed(self.pairs):
            x = old if x is new else x
        return x


def _at_edge(edges: Edges, mode: _Interceptor, role: str) -> Callable[[Tensor], Tensor]:
    """For each of the inputs, or outputs, in turn. The quantizers' own ops are not the module's."""
    indices = count()

    def passed(x: Tensor) -> Tensor:
        own, mode.current = mode.current, (unchanged, mode.current[1])
        try:
            return edges(role, next(indices), x)
        finally:
            mode.current = own

    return passed


def unchanged(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], _: ForwardState) -> Any:
    return func(*args, **kwargs)
