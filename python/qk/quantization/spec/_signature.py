"""A spec in a `state_dict`, so that state is never loaded under another.

It is text in a uint8 tensor, since checkpoint formats hold only tensors, and is padded to one length, since
`torch.distributed.checkpoint` would otherwise refuse the size before we could name the difference.
"""

from __future__ import annotations

import zlib
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from qk.quantization.spec.spec import QuantizationSpec

_LENGTH = 192


def signature(spec: QuantizationSpec) -> str:
    """Names every field. Classes go by their own names, which do not depend on how they were imported."""
    parts = [str(spec)]
    if spec.float_range != (None, None):
        parts.append(f"float_range={list(spec.float_range)}")
    for field in ("qparam_calculator_cls", "range_calculator_cls", "fake_quantize_cls"):
        if (plugin := getattr(spec, field)) != type(spec).model_fields[field].default:
            parts.append(plugin.__name__)
    extras = spec._extra_fields().items()
    parts += (f"{name}={value}" for name, value in extras if isinstance(value, int | float | str))
    text = ascii(", ".join(parts))[1:-1]
    return text if len(text) <= _LENGTH else f"{text[: _LENGTH - 11]}...{zlib.crc32(text.encode()):08x}"


def encode(text: str) -> Tensor:
    return torch.tensor(list(text.ljust(_LENGTH).encode()), dtype=torch.uint8, device="cpu")


def decode(saved: object) -> str:
    if not isinstance(saved, Tensor) or saved.shape != (_LENGTH,):
        return "an unreadable spec"
    return bytes(saved.to(torch.uint8).tolist()).decode("ascii", errors="replace").rstrip()
