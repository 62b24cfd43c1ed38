"""Rounds to a block format in a module's call. Inside `save_codes()`, it leaves a recipe for the result.

A parameter is rounded again. Anything else is formed from its codes, which take a second pass to find.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qk import _torch
from qk._block_formats import Format, format_named
from qk._ops.cuda_graphs import is_being_captured
from qk._ops.table import OPS
from qk._training.flags import read_flag
from qk._training.module import is_plain_call
from qk._training.saving import Saver, current_saver, is_ordinary

_tensor_scale, _fake_quant, _quant, _dequant = (
    OPS[name].overload for name in ("tensor_scale", "block_fake_quant", "block_quant", "block_dequant")
)


class _Encoding(NamedTuple):
    """A tensor's codes, which its other readers may share."""

    encoded: tuple[Tensor, ...]  # block_quant's results, and any tensor scale
    call: tuple[str, int]  # the format, and x's version
    readers: set[int]


def rounded(
    format: str, x: Tensor, enabled: Tensor | None = None, *ends: Tensor, g: Tensor | None = None
) -> Tensor:
    """`ends` is nothing, or a range for each block."""
    low, high = ends or (None, None)
    y: Tensor = _fake_quant(x, format, g, min_val=low, max_val=high, enabled=enabled)
    return y


def round_and_note(
    reader: object, format: str, x: Tensor, enabled: Tensor | None = None, *ends: Tensor
) -> Tensor:
    """The same, for the module `reader`. Nothing may write to `ends` before the backward pass."""
    saver = current_saver() if is_plain_call() else None
    if saver is None or not (is_ordinary(x) and x.numel()):
        return rounded(format, x, enabled, *ends)
    if saver.costs_nothing(x):
        own = (
            ()
            if enabled is None and not ends
            else (x.new_ones(1, dtype=torch.uint8) if enabled is None else enabled.clone(), *ends)
        )
        return saver.note(rounded(format, x, enabled, *ends), partial(rounded, format), (x,), own)
    if not _has_codes(x, format_named(format, "block_fake_quant"), enabled, ends):
        return rounded(format, x, enabled, *ends)
    encoded = _encode(saver, id(reader), format, x.detach() if ends else x, ends)
    y = rounded(format, x, enabled, *ends, g=encoded[3] if len(encoded) > 3 else None)
    return saver.note(y, partial(_decode, format, y.dtype), (), encoded)


def _has_codes(x: Tensor, format: Format, enabled: Tensor | None, ends: tuple[Tensor, ...]) -> bool:
    """NaN spoils its own block's scale, but not a given one. There it needs a code, which only float8 has."""
    keeps_nan = not ends or format.element in ("e4m3", "e5m2")
    return keeps_nan and (enabled is None or (not is_being_captured(x) and read_flag(enabled)))


def _encode(
    saver: Saver, reader: int, format: str, x: Tensor, ends: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    call = format, _torch.version_of(x)
    earlier: Any = saver.roundings[id(x)][1] if id(x) in saver.roundings else None
    # A module that gets the same tensor twice is most likely in a new pass, with new data in old memory.
    if earlier is None or earlier.call != call or reader in earlier.readers:
        g = [_tensor_scale(x, format)] if format_named(format).tensor_scale else []
        low, high = ends or (None, None)
        earlier = _Encoding((*_quant(x, format, *g, min_val=low, max_val=high), *g), call, set())
        saver.roundings.add(x, earlier)
    earlier.readers.add(reader)
    return earlier.encoded  # type: ignore[no-any-return]


def _decode(
    format: str, dtype: torch.dtype, codes: Tensor, scale: Tensor, offset: Tensor, *g: Tensor
) -> Tensor:
    y: Tensor = _dequant(codes, scale, offset, format, *g, dtype=dtype)
    return y
