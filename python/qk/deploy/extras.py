"""Libraries that only some features need."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, feature: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0].replace("_", "-")
        raise ImportError(f"{feature} needs {package}: pip install {package}") from error
