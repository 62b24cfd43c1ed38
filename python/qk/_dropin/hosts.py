"""The libraries that prepare and convert models: torch.ao.quantization and torchao's PT2E.

Each has its own copy of every class, and skips modules that are not instances of its own bases. qk imports
neither: one is deprecated, and the other optional and slow to load.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGES = ("torch.ao.quantization", "torchao.quantization.pt2e")


def host_name(cls: type) -> str | None:
    """The name of a class that a host defines. A user's subclass has none, as it may behave differently."""
    return cls.__name__ if cls.__module__.rpartition(".")[0] in _PACKAGES else None


def is_host_instance(value: object, name: str) -> bool:
    """Whether it really derives from either host's class of that name."""
    return any(host_name(cls) == name for cls in type(value).__mro__)


def register(module: str, base: str, cls: type) -> None:
    """Makes `cls` a virtual subclass of each host's `base`, now or whenever that host is imported."""
    for package in _PACKAGES:
        name = f"{package}.{module}"
        if name in sys.modules and hasattr(sys.modules[name], base):
            getattr(sys.modules[name], base).register(cls)
        else:
            sys.meta_path.insert(0, _AfterImport(name, lambda loaded: getattr(loaded, base).register(cls)))


class _AfterImport(MetaPathFinder):
    """Lets the usual machinery find one module, and calls back once it has been run."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback, self._searching = name, callback, False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Notifying(spec.loader, self._callback)  # type: ignore[assignment]
        return spec


class _Notifying:
    """A loader that calls back after each module."""

    def __init__(self, loader: Any, callback: Callable[[ModuleType], None]) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._callback(module)
