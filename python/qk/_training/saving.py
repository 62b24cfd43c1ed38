"""Saves a recipe for the backward pass in place of a tensor.

Whatever makes a tensor may note how to make it again, from a parameter or from something smaller. Inside
`save_codes()`, a saved-tensor hook then keeps that in its place, whichever op saves it or a view of it.
The hooks run for every saved tensor, so they are written for the ones that have no recipe.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from qk import _torch
from qk._torch import base_of, version_of

Packed = partial[Tensor]  # what autograd keeps: a call that gives the tensor
_unpack = partial.__call__

_Result = TypeVar("_Result")


def save_codes() -> AbstractContextManager[None]:
    """Around a forward pass, has it hold less memory for the backward pass. The gradients are the same.

    A fake-quantized activation is saved as its 8-bit codes, and a fake-quantized parameter is rounded again.
    It has no effect in compiled code, or inside a checkpoint.
    """
    return nullcontext() if torch.compiler.is_compiling() else _whole_block()


@contextmanager
def _whole_block() -> Iterator[None]:
    with Saver() as saver, saver.hooks():
        yield


def new_saver(wanted: bool) -> AbstractContextManager[Saver | None]:
    """For code that sees each op, and can put the hooks around just those that need them."""
    return Saver() if wanted and not torch.compiler.is_compiling() else nullcontext()


def current_saver() -> Saver | None:
    """The one that autograd would call now."""
    hooks = _torch.saved_tensor_hooks()
    return hooks[0] if hooks and type(hooks[0]) is Saver and torch.is_grad_enabled() else None


def unhooked(function: Callable[..., _Result], *args: Any) -> _Result:
    """Spares the hooks a call that saves nothing with a recipe."""
    if torch.compiler.is_compiling() or (saver := current_saver()) is None:
        return function(*args)
    _torch.pop_saved_tensor_hooks()
    try:
        return function(*args)
    finally:
        _torch.push_saved_tensor_hooks(saver, _unpack)


def derive(result: Tensor, function: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """Notes that `function(*sources)` gives `result`, a new dense tensor, and returns that."""
    if not torch.compiler.is_compiling() and (saver := current_saver()) and all(map(is_ordinary, sources)):
        saver.note(result, function, sources)
    return result


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it has values in plain memory, and a version that counts the writes to them."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and not (tensor.is_nested or tensor.is_meta or tensor.is_inference())


class _Notes(dict[int, tuple[Any, Any]]):
    """From a tensor's id to a weak reference and a note, for as long as the tensor lives."""

    def add(self, tensor: Tensor, note: Any) -> None:
        self[id(tensor)] = weakref.ref(tensor, partial(self.pop, id(tensor))), note


class _Recipe(NamedTuple):
    function: Callable[..., Tensor]  # of the sources, and then its own tensors
    sources: tuple[Tensor, ...]  # the model's, which may be written to, or have recipes themselves
    own: tuple[Tensor, ...]
    versions: list[int]  # the result's, and then the sources'


class Saver:
    """The pack hook. What it must keep, it hands on to any hooks that were there before it."""

    is_outside_checkpoints = True

    def __init__(self) -> None:
        self.recipes = _Notes()
        self.roundings = _Notes()  # each tensor's latest, which its other readers may share
        self._outer: tuple[Callable[..., Any], Callable[..., Tensor]] | None = None

    def __enter__(self) -> Saver:
        return self

    def __exit__(self, *error: object) -> None:
        """Autograd keeps the hook for as long as anything that it packed."""
        self.recipes.clear()
        self.roundings.clear()

    def hooks(self, operands: Iterable[Any] | None = None) -> AbstractContextManager[Any]:
        """They are left out where they cannot run, or if none of the op's `operands` has a recipe."""
        if torch.compiler.is_compiling() or not (operands is None or any(map(self.depth_of, operands))):
            return nullcontext()
        if current_saver() or not _torch.may_hook_saved_tensors():
            return nullcontext()
        self._outer = _torch.saved_tensor_hooks()
        return torch.autograd.graph.saved_tensors_hooks(self, _unpack)

    def __call__(self, tensor: Tensor, is_source: bool = False) -> Packed:
        whole = tensor if (base := base_of(tensor)) is None else base
        if id(whole) not in self.recipes and tensor.itemsize == 2:
            self._note_cast(whole)
        if id(whole) in self.recipes and (recipe := self._recipe_of(whole)) and _is_plain_view(tensor, whole):
            view = base is not None and (tensor.shape, tensor.stride(), tensor.storage_offset())
            sources, own = (recipe.sources + recipe.own, ()) if self._outer else (recipe.sources, recipe.own)
            packed = [self(source, True) for source in sources]
            return partial(_form_again, recipe.function, packed, own, whole.stride(), view)
        # A recipe's floats stay here. A parameter takes no more memory, and a hook that rounded it, or a
        # scale, would change the codes.
        if self._outer and not (is_source and tensor.is_floating_point()):
            pack, unpack = self._outer
            return partial(unpack, pack(tensor))
        # An op's own output would keep its node alive, and so itself.
        return partial(_unchanged, tensor if tensor.is_leaf else tensor.detach(), version_of(tensor))

    def hooks_without_values(self, x: Tensor) -> AbstractContextManager[Any]:
        """For an op that saves x, but reads only its shape and strides. It gets unwritten memory back."""
        blank = partial(torch.empty_strided, x.shape, x.stride(), dtype=x.dtype, device=x.device)
        key = id(x)  # autograd keeps the hook, which must not keep x
        return torch.autograd.graph.saved_tensors_hooks(lambda t: blank if id(t) == key else self(t), _unpack)

    def note(
        self,
        result: Tensor,
        function: Callable[..., Tensor],
        sources: tuple[Tensor, ...],
        own: tuple[Tensor, ...] = (),
    ) -> Tensor:
        self.recipes.add(result, _Recipe(function, sources, own, [*map(version_of, (result, *sources))]))
        return result

    def depth_of(self, value: object) -> int:
        """How many recipes, one inside another, it takes to form a tensor again: 0 if it has none."""
        if type(value) is not Tensor:
            return 0
        recipe = self._recipe_of(value if (base := base_of(value)) is None else base)
        return 0 if recipe is None else 1 + max(map(self.depth_of, recipe.sources), default=0)

    def costs_nothing(self, tensor: Tensor) -> bool:
        """Whether it is a parameter, which is kept anyway, or is formed again from one."""
        whole = tensor if (base := base_of(tensor)) is None else base
        if (recipe := self._recipe_of(whole)) and recipe.sources:
            return self.costs_nothing(recipe.sources[0])
        return isinstance(whole, nn.Parameter)

    def _recipe_of(self, whole: Tensor) -> _Recipe | None:
        """None if it has none, or if something has since been written to."""
        if id(whole) not in self.recipes:
            return None
        recipe: _Recipe = self.recipes[id(whole)][1]
        return recipe if recipe.versions == [*map(version_of, (whole, *recipe.sources))] else None

    def _note_cast(self, cast: Tensor) -> None:
        """Under autocast an op saves a cast of its operand, which only the autograd graph connects to it."""
        if cast.grad_fn is None or cast.grad_fn.name() != "ToCopyBackward0" or version_of(cast) > 0:
            return
        node = cast.grad_fn.next_functions[0][0]
        for reference, _ in [*self.recipes.values()]:  # few are alive at once
            source = reference()
            if source is not None and source.grad_fn is node and source.device == cast.device:
                if self._recipe_of(source):
                    self.note(cast, partial(Tensor.to, dtype=cast.dtype), (source,))
                return


def _is_plain_view(tensor: Tensor, whole: Tensor) -> bool:
    return tensor is whole or (is_ordinary(tensor) and tensor.dtype == whole.dtype and not tensor.is_neg())


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """Autograd leaves this check to the hooks."""
    if (now := version_of(tensor)) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a {tensor.dtype} tensor of shape {list(tensor.shape)} is at version {now}; expected version "
            f"{version} instead. If it is a weight, change it after the backward pass, or turn save_codes off"
        )
    return tensor


def _form_again(
    function: Callable[..., Tensor], sources: list[Packed], own: tuple[Tensor, ...], strides: Any, view: Any
) -> Tensor:
    whole = function(*[source().detach() for source in sources], *own)
    if whole.stride() != strides:  # offloading may bring a source back with other strides
        whole = whole.new_empty_strided(whole.shape, strides).copy_(whole)
    return whole.as_strided(*view) if view else whole


# Eager code between two compiled parts calls the hooks, which the compiler would take for the model's code.
for _hook in (Saver.__call__, _unchanged, _form_again):
    _torch.never_compile_alone(_hook)
