"""Facts about the real module, for code that is being traced."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

_Function = TypeVar("_Function", bound=Callable[..., Any])


def runs_for_real(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would take a second to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@runs_for_real
def exporting() -> bool:
    """Whether ops are being recorded as a program that users keep. Traced, torch 2.11 would always say so."""
    return torch.compiler.is_exporting() or (
        not torch.compiler.is_compiling() and torch._C._get_tracing_state() is not None
    )


@dataclass
class RealFlags:
    """An exporter swaps a module's buffers for tensors without values, but does not look in here."""

    by_name: dict[str, Tensor | None]


@runs_for_real
def is_on(flags: RealFlags, name: str) -> bool:
    tracing = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return bool(flags.by_name[name])
    finally:
        torch._C._set_tracing_state(tracing)  # type: ignore[attr-defined]


@runs_for_real
def exporting_to_onnx() -> bool:
    return torch.onnx.is_in_onnx_export()
