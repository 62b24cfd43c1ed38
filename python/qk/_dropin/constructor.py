"""`with_args`, in a form that both hosts take."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any


@dataclass(frozen=True, eq=False)
class Constructor:
    """A class with some of its arguments. `callable_args` are called for a new value at each construction."""

    p: partial[Any]  # the hosts read these two names
    callable_args: dict[str, Callable[[], Any]] = field(default_factory=dict)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        made = {name: make() for name, make in self.callable_args.items() if name not in kwargs}
        return self.p(*args, **made, **kwargs)

    def with_args(self, **kwargs: Any) -> Constructor:
        # torchao passes its spec's ch_axis even when that is unset.
        given = {name: value for name, value in kwargs.items() if (name, value is None) != ("ch_axis", True)}
        deferred = {name: make for name, make in self.callable_args.items() if name not in given}
        return Constructor(partial(self.p, **given), deferred)

    def with_callable_args(self, **kwargs: Callable[[], Any]) -> Constructor:
        return Constructor(self.p, {**self.callable_args, **kwargs})

    @property
    def __name__(self) -> str:
        """Includes the observer's, since torchao drops `ch_axis` unless it finds "PerChannel" here."""
        observer = self.p.keywords.get("observer")
        while hasattr(observer, "p"):
            observer = observer.p.func  # type: ignore[union-attr]
        inner = getattr(observer, "__name__", None)
        return self.p.func.__name__ + (f"[{inner}]" if inner else "")

    def _parts(self) -> tuple[Any, ...]:
        return self.p.func, self.p.keywords, self.callable_args

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constructor) and self._parts() == other._parts()

    def __hash__(self) -> int:
        return hash(self.p.func)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.p.keywords.items())
        return f"{self.p.func.__name__}.with_args({arguments})"


class WithArgs:
    @classmethod
    def with_args(cls, **kwargs: Any) -> Constructor:
        """A constructor with those arguments bound, for a QConfig or a QuantizationSpec."""
        return Constructor(partial(cls)).with_args(**kwargs)

    @classmethod
    def with_callable_args(cls, **kwargs: Callable[[], Any]) -> Constructor:
        """Like `with_args`, but each value is a function that is called at each construction."""
        return Constructor(partial(cls), kwargs)
