"""Takes the place of one module's `forward`, in a way that torch, pickle and trainers can work with."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any

from torch import nn

_ATTRIBUTE = "_qk_forward"


class Override:
    """A subclass gives `__call__`.

    The module gets a method of this object. torch.compile knows a method by its code, so identical blocks
    share one graph. It would know the object itself by its identity.
    """

    __call__: Callable[..., Any]
    _function: Any  # each has its own, to hold the signature by which libraries match up arguments

    def __new__(cls, *_: Any, **__: Any) -> Any:
        """Unpickling may ask for `forward` before it has set the state."""

        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            # For mixed precision, accelerate takes this function and binds it to the module.
            return (self if isinstance(self, Override) else getattr(self, _ATTRIBUTE))(*args, **kwargs)

        override = super().__new__(cls)
        override._function = forward
        return override

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._install()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_function"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._copy_signature()

    @property
    def forward(self) -> Callable[..., Any]:
        return MethodType(self._function, self)

    def call_original(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.replaced is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        return self.replaced(*args, **kwargs)

    def remove(self) -> None:
        self.unwrap()
        del vars(self.module)[_ATTRIBUTE], vars(self.module)["forward"]
        if self.replaced is not None:
            self.module.forward = self.replaced

    def unwrap(self) -> None:
        """Takes off what has been put around it since, as accelerate does for mixed precision."""
        if getattr(vars(self.module).get("_original_forward"), "__self__", None) is self:
            del vars(self.module)["_original_forward"]
        self.module.forward = self.forward

    def _install(self) -> None:
        self.replaced = vars(self.module).get("forward")
        self._copy_signature()
        vars(self.module).update({_ATTRIBUTE: self, "forward": self.forward})

    def _copy_signature(self) -> None:
        own = self.replaced or inspect.getattr_static(type(self.module), "forward").__get__(self.module)
        try:
            signature = inspect.signature(own)
        except ValueError:  # a native function has none
            return
        bound = inspect.Parameter("_qk_self", inspect.Parameter.POSITIONAL_ONLY)
        self._function.__signature__ = signature.replace(parameters=[bound, *signature.parameters.values()])


class GuardedTrain:
    """Takes the place of a module's own `train`, which may give the modules in it new forwards.

    transformers does so with the `kernels` package. Each new forward is overridden in its turn.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        vars(module)["train"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _overriding_anew(self.module):
            return type(self.module).train(self.module, *args, **kwargs)

    def remove(self) -> None:
        del vars(self.module)["train"]


def guard_modes(model: nn.Module) -> list[GuardedTrain]:
    return [
        GuardedTrain(module)
        for module in model.modules()
        if type(module).train is not nn.Module.train and "train" not in vars(module)
    ]


@contextmanager
def _overriding_anew(model: nn.Module) -> Iterator[None]:
    """The block finds each module as it would be without qk, so it may replace a forward, or wrap one."""
    overrides: list[Any] = [
        own
        for module in model.modules()
        if (own := vars(module).get(_ATTRIBUTE))
        and getattr(vars(module).get("forward"), "__self__", None) is own
    ]
    for override in overrides:
        override.remove()
    try:
        yield
    finally:
        for override in overrides:
            override._install()
