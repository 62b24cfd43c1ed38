"""Facts about the real module, for code that is being traced."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.jit import is_tracing  # type: ignore[attr-defined]

from qk._torch import is_transformed, read_untraced, runs_for_real


def is_traced() -> bool:
    return torch.compiler.is_compiling() or is_tracing()


@runs_for_real
def exporting() -> bool:
    """Whether ops are being recorded as a program that users keep. Traced, torch 2.11 would always say so."""
    return torch.compiler.is_exporting() or (not torch.compiler.is_compiling() and is_tracing())


@runs_for_real
def may_fuse() -> bool:
    """Whether qk's private ops and autograd Functions may run. Exporters and transforms need public ops."""
    return not (exporting() or is_transformed())


@runs_for_real
def exporting_to_onnx() -> bool:
    return torch.onnx.is_in_onnx_export()


@dataclass
class RealFlags:
    """An exporter swaps a module's buffers for tensors without values, but does not look in here.

    Stored pickles name this class.
    """

    by_name: dict[str, Tensor | None]


@runs_for_real
def is_on(flags: RealFlags, name: str) -> bool:
    flag = flags.by_name[name]
    return flag is not None and read_untraced(flag)
