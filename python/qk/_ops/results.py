"""Uninitialised results for the ops, from their arguments by name. Sizes may be symbolic."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from qk._block_formats import format_named
from qk._formats import FLOAT_TYPES

MASK_BITS = 32

Arguments = dict[str, Any]


def _holds(condition: bool | torch.SymBool) -> bool:
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    return guard_or_false(condition)


def _is_dense(x: Tensor) -> bool:
    """As View::dense. torch's own test differs: it can be misled by the stride of a dimension of size 1."""
    remaining = [d for d in range(x.dim()) if not _holds(x.shape[d] == 1)]
    expected = 1
    while remaining:
        innermost = next((d for d in reversed(remaining) if _holds(x.stride(d) == expected)), None)
        if innermost is None:
            return _holds(x.numel() == 0)
        remaining.remove(innermost)
        expected *= x.shape[innermost]
    return True


def like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """With x's strides if it is dense, else row-major ones."""
    if _is_dense(x):
        return x.new_empty_strided(x.shape, x.stride(), dtype=dtype)
    return x.new_empty(x.shape, dtype=dtype)


def empty_mask(x: Tensor) -> Tensor:
    return x.new_empty((x.numel() + MASK_BITS - 1) // MASK_BITS, dtype=torch.int32)


def codes(a: Arguments) -> Tensor:
    element = FLOAT_TYPES.get(a.get("element", ""))
    return like(a["x"], a["dtype"] or (element.storage if element else torch.int8))


def floats(a: Arguments) -> Tensor:
    return like(a["x"], a["dtype"] or torch.float32)


def rounded(a: Arguments) -> Tensor:
    return like(a["x"])


def rounded_and_mask(a: Arguments) -> tuple[Tensor, Tensor]:
    x = a["x"]
    return like(x), empty_mask(x) if a.get("with_mask", True) else x.new_empty(0, dtype=torch.int32)


def rounded_with_codes(a: Arguments) -> tuple[Tensor, ...]:
    x = a["x"]
    return *rounded_and_mask(a), x.new_empty(x.numel(), dtype=torch.uint8), empty_mask(x)


def gradient(a: Arguments) -> Tensor:
    grad: Tensor = a["grad"]
    return grad.new_empty_strided(grad.shape, a["strides"])


def gradient_and_sums(a: Arguments) -> tuple[Tensor, ...]:
    x = a["x"]
    parameters = (x.new_empty(()) if p is None else like(p) for p in (a["scale"], a["zero_point"]))
    return like(x), *(x.new_empty_strided(p.shape, p.stride(), dtype=torch.float64) for p in parameters)


def fold_gradients(a: Arguments) -> tuple[Tensor, Tensor]:
    return gradient(a), a["grad"].new_empty(a["grad"].shape[:1])


def block_codes(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    x, format = a["x"], format_named(a["format"], "block_quant")
    (of_codes, of_scale, of_offset), counts = format._dtypes(x.dtype), format._counts(x.shape)
    offset = (
        x.new_empty(0, dtype=torch.float32) if of_offset is None else x.new_empty(counts, dtype=of_offset)
    )
    return like(x, of_codes), x.new_empty(counts, dtype=of_scale), offset


def block_floats(a: Arguments) -> Tensor:
    as_input = format_named(a["format"], "block_dequant").storage == "input"
    return like(a["codes"], a["dtype"] or (a["scale"].dtype if as_input else torch.float32))


def packed(a: Arguments) -> Tensor:
    codes: Tensor = a["codes"]
    return codes.new_empty((*codes.shape[:-1], (codes.shape[-1] * a["bits"] + 7) // 8), dtype=torch.uint8)


def unpacked(a: Arguments) -> Tensor:
    packed: Tensor = a["packed"]
    length = packed.shape[-1] * 8 // a["bits"] if a["length"] is None else a["length"]
    return packed.new_empty((*packed.shape[:-1], length), dtype=a["dtype"] or torch.uint8)


def deq_bytes(a: Arguments) -> Tensor:
    x: Tensor = a["x"]
    dtype = torch.int8 if all(word >> 46 & 1 for word in a["deq"]) else torch.uint8
    if a["half_block"] is not None:
        return x.new_empty((*x.shape[:-1], 2 * x.shape[-1]), dtype=dtype)
    return like(x, dtype) if len(a["deq"]) == 1 else x.new_empty(x.shape, dtype=dtype)


def expect_out_like(op: str, out: Tensor, result: Tensor) -> None:
    for what in ("dtype", "shape", "device"):
        if getattr(out, what) != getattr(result, what):
            raise RuntimeError(
                f"qk.{op}: out has {what} {getattr(out, what)}, but the result has {getattr(result, what)}"
            )
