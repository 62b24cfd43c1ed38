"""Saves a recipe for the backward pass in place of a tensor.

Whatever makes a tensor may note how to make it again from smaller ones, or from a parameter. Inside
`save_codes()`, a saved-tensor hook then keeps those in its place, whichever op saves it or a view of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from qk import _torch

Packed = Callable[[], Tensor]  # what autograd keeps; calling it gives the tensor


def save_codes() -> AbstractContextManager[None]:
    """Around a forward pass, has it hold less memory for the backward pass. The gradients are the same.

    A fake-quantized activation is saved as its 8-bit codes, and a fake-quantized parameter is rounded again.
    It has no effect in compiled code, or inside a checkpoint.
    """
    if torch.compiler.is_compiling() or current_saver() or not _torch.may_hook_saved_tensors():
        return nullcontext()
    return _hooked(Saver(_torch.saved_tensor_hooks()))


@contextmanager
def _hooked(saver: Saver) -> Iterator[None]:
    try:
        with torch.autograd.graph.saved_tensors_hooks(saver, _unpack):
            yield
    finally:
        saver.forget()  # autograd keeps the hook for as long as anything that it packed


def current_saver() -> Saver | None:
    """The one that autograd would call now."""
    hooks = _torch.saved_tensor_hooks()
    return hooks[0] if hooks and type(hooks[0]) is Saver and torch.is_grad_enabled() else None


def derive(result: Tensor, function: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """Notes that `function(*sources)` gives `result`, a new dense tensor, and returns that."""
    if not torch.compiler.is_compiling() and (saver := current_saver()) and all(map(is_ordinary, sources)):
        saver.note(result, function, sources)
    return result


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it has memory of its own kind, and a version that counts the writes to it."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and not (tensor.is_nested or tensor.is_meta or tensor.is_inference() or tensor.is_neg())


class _Recipe(NamedTuple):
    function: Callable[..., Tensor]
    sources: tuple[Tensor, ...]
    versions: list[int]  # the result's, and then the sources'
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]


class Saver:
    """The pack hook. What it must keep, it hands on to any hooks that were there before it."""

    def __init__(self, outer: tuple[Callable[..., Any], Callable[..., Tensor]] | None) -> None:
        self.roundings = WeakIdKeyDictionary()  # each tensor's latest, which its other readers may share
        self._outer = outer
        self._recipes: WeakKeyDictionary[torch.UntypedStorage, _Recipe] = WeakKeyDictionary()
        self._by_node: WeakValueDictionary[object, Tensor] = WeakValueDictionary()

    def __call__(self, tensor: Tensor) -> Packed:
        if (recipe := self._recipe_of(tensor) or self._recipe_of_cast(tensor)) is None:
            return self._keep(tensor)
        layout, view = (
            (recipe.shape, recipe.strides),
            (tensor.shape, tensor.stride(), tensor.storage_offset()),
        )
        return partial(_form_again, recipe.function, [*map(self, recipe.sources)], layout, view)

    def note(self, result: Tensor, function: Callable[..., Tensor], sources: tuple[Tensor, ...]) -> None:
        versions = [*map(_torch.version_of, (result, *sources))]
        recipe = _Recipe(function, sources, versions, result.dtype, result.shape, result.stride())
        self._recipes[result.untyped_storage()] = recipe
        if result.grad_fn is not None:
            self._by_node[result.grad_fn] = result

    def costs_nothing(self, tensor: Tensor) -> bool:
        """Whether it is a parameter, which is kept anyway, or is formed again from one."""
        recipe = self._recipe_of(tensor)
        return self.costs_nothing(recipe.sources[0]) if recipe else isinstance(_base(tensor), nn.Parameter)

    def forget(self) -> None:
        for table in (self.roundings, self._recipes, self._by_node):
            table.clear()

    def _recipe_of(self, tensor: Tensor) -> _Recipe | None:
        """That of its memory, unless something has since been written to."""
        recipe = self._recipes.get(tensor.untyped_storage()) if is_ordinary(tensor) else None
        if recipe is None or recipe.dtype != tensor.dtype:
            return None
        return recipe if recipe.versions == [*map(_torch.version_of, (tensor, *recipe.sources))] else None

    def _recipe_of_cast(self, tensor: Tensor) -> _Recipe | None:
        """Under autocast an op saves a cast of its operand, which only the autograd graph connects to it."""
        node = (cast := _base(tensor)).grad_fn
        if node is None or node.name() != "ToCopyBackward0" or _torch.version_of(cast) > 0:
            return None
        source = self._by_node.get(node.next_functions[0][0])
        if source is None or source.device != cast.device or self._recipe_of(source) is None:
            return None
        self.note(cast, partial(Tensor.to, dtype=cast.dtype), (source,))
        return self._recipe_of(tensor)

    def _keep(self, tensor: Tensor) -> Packed:
        if self._outer is not None:
            pack, unpack = self._outer
            return partial(unpack, pack(tensor))
        # An op's own output would keep its node alive, and so itself.
        return partial(_unchanged, tensor if tensor.is_leaf else tensor.detach(), _torch.version_of(tensor))


def _base(tensor: Tensor) -> Tensor:
    return tensor if (base := _torch.base_of(tensor)) is None else base


def _unpack(packed: Packed) -> Tensor:
    with torch.no_grad():
        return packed()


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """Autograd leaves this check to the hooks."""
    if (now := _torch.version_of(tensor)) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a {tensor.dtype} tensor of shape {list(tensor.shape)} is at version {now}; expected version "
            f"{version} instead. If it is a weight, change it after the backward pass, or turn save_codes off"
        )
    return tensor


def _form_again(function: Callable[..., Tensor], sources: list[Packed], layout: Any, view: Any) -> Tensor:
    whole = function(*(source() for source in sources))
    if whole.stride() != layout[1]:  # offloading may bring a source back with other strides
        whole = whole.new_empty_strided(*layout).copy_(whole)
    return whole.as_strided(*view)


# Eager code between two compiled parts calls the hooks, which the compiler would take for the model's code.
_torch.never_compile_alone(Saver.__call__)
_torch.never_compile_alone(_unpack)
