"""Plug-ins by name."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

from qk._text import look_up

_Class = TypeVar("_Class", bound=type)


class Registry:
    """A class that defines `REGISTRY` keeps a table of its subclasses there, for specs to name."""

    REGISTRY: ClassVar[dict[str, Any]]
    _BASE: ClassVar[type | None] = None  # of the plug-ins, if it is not this class
    # Methods that a plug-in may define by mistake, and the right ones.
    _NOT_CALLED: ClassVar[Mapping[str, str]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for wrong, right in cls._NOT_CALLED.items():
            if wrong in vars(cls) and not replaces(cls, right):
                raise TypeError(f"{cls.__name__} defines {wrong}, which qk never calls; define {right}")

    @classmethod
    def register(cls, key: str) -> Callable[[_Class], _Class]:
        """A class decorator. Registering a key again warns and replaces."""
        if not isinstance(key, str) or not key:
            raise ValueError(f'register takes a name, as in @{cls.__name__}.register("mine"), not {key!r}')

        def decorate(plugin: _Class) -> _Class:
            cls._check_subclass(plugin)
            if key in cls.REGISTRY:
                old = cls.REGISTRY[key].__name__
                warnings.warn(f"{plugin.__name__} replaces {old} as {cls.__name__} {key!r}", stacklevel=2)
            cls.REGISTRY[key] = plugin
            return plugin

        return decorate

    @classmethod
    def unregister(cls, key: str) -> None:
        """Forgets a key. Specs already made keep the class."""
        del cls.REGISTRY[look_up(cls.__name__, key, {name: name for name in cls.REGISTRY})]

    @classmethod
    def get_class(cls, key: str) -> Any:
        return look_up(cls.__name__, key, cls.REGISTRY)

    @classmethod
    def list_registry_keys(cls) -> list[str]:
        return list(cls.REGISTRY)

    @classmethod
    def _check_subclass(cls, plugin: Any) -> Any:
        if not (isinstance(plugin, type) and issubclass(plugin, cls._BASE or cls)):
            raise ValueError(f"expected a subclass of {(cls._BASE or cls).__name__}, not {plugin!r}")
        return plugin


def replaces(stage: type, method: str) -> bool:
    """Whether any class outside qk defines the method, so that a kernel cannot stand in for it."""
    return any(method in vars(base) and not base.__module__.startswith("qk.") for base in stage.mro())
