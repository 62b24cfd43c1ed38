"""The libraries that prepare and convert models: torch.ao.quantization and torchao's PT2E.

Each has its own copy of every class, and skips modules that are not instances of its own bases. qk imports
neither: one is deprecated, and the other optional and slow to load.
"""

from __future__ import annotations

from qk._torch import after_import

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
        after_import(f"{package}.{module}", lambda loaded: getattr(loaded, base).register(cls))
