"""The block formats' ops as typed functions. See docs/reference/formats.md."""

from __future__ import annotations

import torch
from torch import Tensor

from qk._block_formats import Format
from qk._ops.arguments import as_scale, call, expect_dtype


def _name(op: str, format: Format | str) -> str:
    if not isinstance(format, Format | str):
        raise RuntimeError(
            f"qk.{op}: format is of type {type(format).__name__}, but must be a qk.Format or a name"
        )
    return format if isinstance(format, str) else format.name


def _given(op: str, tensor_scale: Tensor | float | None, x: Tensor) -> Tensor | None:
    return None if tensor_scale is None else as_scale(op, "tensor_scale", tensor_scale, x)


def tensor_scale(x: Tensor, format: Format | str) -> Tensor:
    """The float32 scale that all of x shares, in a format that has one, such as NVFP4."""
    return call("tensor_scale", None, x, _name("tensor_scale", format))


def block_fake_quant(
    x: Tensor,
    format: Format | str,
    tensor_scale: Tensor | float | None = None,
    *,
    min_val: Tensor | None = None,
    max_val: Tensor | None = None,
) -> Tensor:
    """Rounds x to a format, in which each block finds its own scale. The result has x's dtype.

    The scales are constants to the gradient, which passes straight through as `format.gradient` says.

    Args:
        x: float32, bfloat16 or float16. The format's block must divide its shape.
        format: A `qk.Format`, or a key of `qk.FORMATS`.
        tensor_scale: For a format that has one. By default it is `qk.tensor_scale(x, format)`.
        min_val: With `max_val`, a float32 range for each block, to use in place of the block's own.
    """
    op = "block_fake_quant"
    return call(op, None, x, _name(op, format), _given(op, tensor_scale, x), min_val=min_val, max_val=max_val)


def block_quant(
    x: Tensor,
    format: Format | str,
    tensor_scale: Tensor | float | None = None,
    *,
    min_val: Tensor | None = None,
    max_val: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes of x, a byte each, and then each block's scale and offset. Without offsets, the last is None.

    The arguments are `block_fake_quant`'s.
    """
    op = "block_quant"
    codes, scale, offset = call(
        op, None, x, _name(op, format), _given(op, tensor_scale, x), min_val=min_val, max_val=max_val
    )
    return codes, scale, offset if offset.shape == scale.shape else None


def block_dequant(
    codes: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    format: Format | str,
    tensor_scale: Tensor | float | None = None,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """From `block_quant`'s results to exactly `block_fake_quant`'s, given x's dtype.

    Args:
        tensor_scale: The one that `block_quant` used, if the format has one.
        dtype: float32, bfloat16 or float16. The default is the scale's under "input" storage, else float32.
    """
    op = "block_dequant"
    expect_dtype(op, dtype, (torch.float32, torch.bfloat16, torch.float16))
    return call(
        op, None, codes, scale, offset, _name(op, format), _given(op, tensor_scale, codes), dtype=dtype
    )


def pack(codes: Tensor, bits: int, order: str = "stream") -> Tensor:
    """Sets the low `bits` bits of each code side by side, along the last dimension, as uint8.

    Args:
        order: In "stream", code i starts at bit `i * bits`, and zeros fill a row's last byte. In "halves",
            byte j of each 32 four-bit codes holds code j low and code j + 16 high, as in GGUF.
    """
    return call("pack", None, codes, bits, order)


def unpack(
    packed: Tensor,
    bits: int,
    order: str = "stream",
    *,
    length: int | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Undoes `pack`.

    Args:
        length: How many codes a row has. By default, as many as its bytes hold.
        dtype: uint8 (the default), or int8 for two's complement codes.
    """
    expect_dtype("unpack", dtype, (torch.uint8, torch.int8))
    return call("unpack", None, packed, bits, order, length=length, dtype=dtype)
